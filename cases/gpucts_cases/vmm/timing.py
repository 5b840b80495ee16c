"""The property that times the virtual memory calls."""

from gpucts.listing import Listing
from gpucts.regions import Fact
from gpucts_cases.kits.shapes import one_of
from gpucts_cases.kits.timing import driver_line, timed_property
from gpucts_cases.vmm.worker import timing

_CALLS = timing.MAPPING | timing.SHARING
TIMED_FACTS = {"calls": Fact(str, f"the driver calls of a timed job: {'; '.join(_CALLS)}")}


def _opening(listing: Listing) -> str:
    listing.add("driver = open_stand_in()" if listing.host.backend == "cpu" else driver_line(listing.host))
    return "lambda: None"


TIMED = timed_property("vmm", timing.run, timing.job_of, {"calls": one_of(_CALLS)}, opening=_opening)
