"""The result of running and checking one call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpucts.host import Call, Observation
from gpucts.tally import Tally
from gpucts.verdict import Mismatch

_COMPARED_WORDS = 12


@dataclass(frozen=True)
class Failure:
    call: Call
    kind: str
    """One of "wrong", "exception", "crash" and "hang", or "unjudged" if the checking code itself raised."""
    mismatches: Sequence[Mismatch]
    output: str = ""
    observation: Observation | None = None
    inactive: Sequence[str] = ()
    """The known defects that this looks like, but whose own reproducers pass here."""
    beyond_ceiling: Sequence[str] = ()
    """The known defects that cover this input, but do not allow a result that is wrong in this way."""

    @property
    def signature(self) -> tuple[str, str]:
        return self.kind, self.mismatches[0].quantity

    @property
    def loses_worker(self) -> bool:
        return self.kind in ("crash", "hang")

    def same_as(self, other: "Failure") -> bool:
        """Returns whether both are the same failure, so that shrinking does not drift to another defect."""
        return (self.signature, self._wording()) == (other.signature, other._wording())

    def _wording(self) -> list[str]:
        """Returns the first words of an error's text, without numbers such as sizes and addresses."""
        line = "" if self.kind in ("wrong", "hang") else self.mismatches[0].message.partition("\n")[0]
        return re.findall(r"\b[^\W\d]+\b", line)[:_COMPARED_WORDS]


@dataclass(frozen=True)
class CallResult:
    tally: Tally
    failure: Failure | None = None
