"""One pass over a case. A normal run makes one pass; --duration makes more until the time is up."""

import math
import time
from dataclasses import dataclass, field

from gpucts.tally import Tally


@dataclass
class SearchPass:
    number: int = 0
    """The first pass is number 0."""
    tally: Tally = field(default_factory=Tally)
    """The totals of all passes so far."""
    seconds: float = 0
    """The time that the earlier passes took."""
    length: float = math.inf
    """The seconds that each of the case's searches may take in this pass."""
    end: float = math.inf
    """When all searching must stop, on the monotonic clock."""
    generates: bool = False
    """Whether the case generates inputs, so that another pass would try new ones."""
    slowest_call: float = 0
    """The seconds that the slowest call of any pass has taken."""

    @property
    def left(self) -> float:
        return self.end - time.monotonic()
