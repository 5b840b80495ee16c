"""Shows the first failures in full while the run goes on."""

import textwrap
from collections.abc import Callable

from gpucts.record import Outcome
from gpucts.reports.causes import cause_of
from gpucts.reports.delivery import Delivery
from gpucts.session.caseid import CaseId
from gpucts.util.text import printable

_MOST_CAUSES = 3


class FirstFailures:
    """With `as_found`, the very first is also shown before it is shrunk, which can take a minute."""

    def __init__(self, say: Callable[[str], None], as_found: bool) -> None:
        self._say, self._awaits_first = say, as_found
        self._causes: set[str] = set()

    def show(self, case: CaseId, delivery: Delivery, is_last: bool) -> None:
        """The last case's result is left to the summary, which follows at once."""
        result = delivery.result
        if not result.outcome.red or result.outcome is Outcome.NOT_RUN or result.shrunk_in:
            return
        cause = cause_of(result)
        if delivery.interim and self._awaits_first:
            heading = "First failure"
        elif delivery.interim or is_last or cause in self._causes or len(self._causes) >= _MOST_CAUSES:
            return
        else:
            heading = "Diagnosis"
            self._causes.add(cause)
        self._awaits_first = False
        self._say(
            printable(f"{heading}: {case.case} on {case.device}\n{textwrap.indent(result.message, '  ')}")
        )
