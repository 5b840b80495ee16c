"""What a case has done so far, and how long it may go on. Only under --duration is there a second turn."""

import math
import time
from dataclasses import dataclass, field

from gpucts.engine.tally import Tally


@dataclass
class Turn:
    number: int = 0
    tally: Tally = field(default_factory=Tally)
    seconds: float = 0
    """What the earlier turns took."""
    length: float = math.inf
    """For each of the case's searches."""
    end: float = math.inf
    """Of all searching, on the monotonic clock."""
    generates: bool = False
    """Another turn would try other calls."""
    slowest_call: float = 0
    """In seconds, of all turns so far."""

    @property
    def left(self) -> float:
        return self.end - time.monotonic()
