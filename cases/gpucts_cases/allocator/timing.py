"""The property that times the allocator."""

from dataclasses import replace

from gpucts.host import Call
from gpucts.listing import Listing
from gpucts.regions import Fact
from gpucts.workers import WorkerSpec
from gpucts_cases.allocator.worker import timing
from gpucts_cases.kits.segments import SETTINGS, begin_script, environment_for, settings_of
from gpucts_cases.kits.shapes import one_of
from gpucts_cases.kits.timing import WORKER, driver_line, timed_property, torch_opening

_WORK = (*timing.REQUESTS, timing.THREADS, timing.GROWTH)
TIMED_FACTS = {"work": Fact(str, f"what a timed job does: {'; '.join(_WORK)}")}


def _worker(call: Call) -> WorkerSpec:
    return replace(WORKER, environment={**environment_for(str(settings_of(call))), **WORKER.environment})


def _opening(listing: Listing) -> str:
    begin_script(listing, str(settings_of(listing.call)))
    if any(job["work"] == timing.GROWTH for job in listing.call["jobs"]):
        listing.add(driver_line(listing.host))
    return torch_opening(listing)


TIMED = timed_property(
    "allocator",
    timing.run,
    timing.job_of,
    {"work": one_of(_WORK)},
    opening=_opening,
    call_keys=SETTINGS,
    worker=_worker,
)
