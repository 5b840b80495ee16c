import pytest

from gpucts.check import Check
from gpucts_cases.kits.timing import check_times
from gpucts_cases.vmm.timing import TIMED
from gpucts_cases.vmm.worker.timing import MAPPING, SHARING

USES = {"mapping": MAPPING, "sharing": SHARING}


@pytest.mark.parametrize("use", USES, ids="time-{}".format)
def test_cost(check: Check, use: str) -> None:
    """A driver call takes about as long among many live mappings as among few."""
    if use == "sharing":
        check.needs("fd sharing")
    check_times(check, TIMED, {"jobs": [{"size": 300, "calls": name} for name in USES[use]]})
