from collections.abc import Collection

import pytest

from gpucts.check import Check
from gpucts_cases.allocator.timing import TIMED
from gpucts_cases.allocator.worker.timing import GROWTH, REQUESTS, THREADS
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.timing import check_times

USES: dict[str, list[tuple[Collection[str], int]]] = {
    # The smaller size comes first, because a slow allocator may take minutes to make the larger one's blocks.
    "requests": [(REQUESTS, 1_000), (REQUESTS, 10_000)],
    "threads": [([THREADS], 10)],
    "growth": [([GROWTH], 300)],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use", USES, ids="time-{}".format)
def test_cost(check: Check, use: str, mode: str) -> None:
    """A request takes about as long among many live blocks, segments or threads as among few."""
    check.needs(mode)
    calls = (
        {"settings": MODES[mode], "jobs": [{"size": size, "work": name} for name in names]}
        for names, size in USES[use]
    )
    check_times(check, TIMED, *calls)
