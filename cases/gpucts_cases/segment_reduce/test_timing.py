import pytest

from gpucts.check import Check
from gpucts_cases.kits.timing import check_times
from gpucts_cases.segment_reduce.timing import TIMED
from gpucts_cases.segment_reduce.worker.timing import VARIANTS
from gpucts_reference.segment_reduce import IDENTITIES


@pytest.mark.torch_only
@pytest.mark.parametrize("reduce", IDENTITIES, ids="time-{}".format)
def test_cost(check: Check, reduce: str) -> None:
    """The forward and backward passes take time in proportion to the data, however it is segmented."""
    size = 128_000 if check.device.backend == "cpu" else 4_096_000
    jobs = [
        {"size": size, "reduce": reduce, "backward": backward, "layout": layout, **columns}
        for backward in (False, True)
        for layout in ("few long", "many short", "skewed")
        for columns in ({}, {"columns": 16})
    ]
    if reduce == "sum":
        short = [job for job in jobs if job["layout"] == "many short" and "columns" in job]
        jobs += [job | {"variant": variant} for job in short for variant in VARIANTS]
    check_times(check, TIMED, {"jobs": jobs})
