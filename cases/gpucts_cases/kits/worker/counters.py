"""What is in use, measured outside the bookkeeping of torch and of the driver."""

import os
from dataclasses import dataclass
from typing import Literal

FDS, ADDRESS_SPACE, DEVICE_MEMORY = "fds", "address space", "device memory"
"""The first two are a process's own. The last is the whole GPU's, so other processes move it too."""


@dataclass
class LeakResult:
    """What the leak rule has found of one counter."""

    outcome: Literal["clear", "leak", "held back", "undecided"]
    rounds: int
    trial_rounds: int
    """The last rounds, in which the counter was on trial."""
    rises: list[int]
    """In those rounds."""
    last_levels: list[int]
    why_undecided: str = ""


def process_counters() -> dict[str, int]:
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[0])
    return {FDS: len(os.listdir("/proc/self/fd")), ADDRESS_SPACE: pages * os.sysconf("SC_PAGE_SIZE")}
