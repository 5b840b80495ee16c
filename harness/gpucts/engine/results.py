"""What came of trying one call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpucts.engine.tally import Tally
from gpucts.host import Call, Observation
from gpucts.verdict import Mismatch

_COMPARED_WORDS = 12


@dataclass(frozen=True)
class Failure:
    call: Call
    kind: str
    """wrong, exception, crash, hang, or unjudged when the judge itself raised."""
    mismatches: Sequence[Mismatch]
    output: str = ""
    observation: Observation | None = None
    inactive: Sequence[str] = ()
    """The known defects that would have excused it, had their witness reproduced."""
    beyond_ceiling: Sequence[str] = ()
    """Those in whose regions it is wrong in another way than they describe."""

    @property
    def signature(self) -> tuple[str, str]:
        return self.kind, self.mismatches[0].quantity

    def same_as(self, other: "Failure") -> bool:
        """Shrinking and confirming keep to one failure, so as not to slip from one defect to another."""
        return (self.signature, self._wording()) == (other.signature, other._wording())

    def _wording(self) -> list[str]:
        """How an error's message begins, without its sizes and addresses."""
        line = "" if self.kind in ("wrong", "hang") else self.mismatches[0].message.partition("\n")[0]
        return re.findall(r"\b[^\W\d]+\b", line)[:_COMPARED_WORDS]


@dataclass(frozen=True)
class CallResult:
    tally: Tally
    failure: Failure | None = None
