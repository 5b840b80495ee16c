import pytest

from gpucts.check import Check
from gpucts_cases.igamma.timing import TIMED
from gpucts_cases.igamma.worker.timing import BRANCHES, FUNCTIONS
from gpucts_cases.kits.timing import check_times


@pytest.mark.torch_only
@pytest.mark.parametrize("dtype", ["float32", "float64"], ids="time-{}".format)
def test_cost(check: Check, dtype: str) -> None:
    """Each of the kernel's methods takes time in proportion to the number of elements."""
    size = 8_000 if check.device.backend == "cpu" else 4_096_000
    jobs = [
        {"size": size, "function": function, "branch": branch, "dtype": dtype}
        for function in FUNCTIONS
        for branch in BRANCHES
    ]
    check_times(check, TIMED, {"jobs": jobs})
