"""The property that times segment_reduce."""

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.kits.shapes import Positive, one_of
from gpucts_cases.kits.timing import timed_property
from gpucts_cases.segment_reduce.worker import timing
from gpucts_reference.segment_reduce import IDENTITIES

TIMED_FACTS = {
    "longest": Fact(float, "the length of the longest segment of a timed job"),
    "zeros": Fact(bool, "half the data of a timed job are zeros"),
}
_KEYS = {
    "reduce": one_of(IDENTITIES),
    "backward": bool,
    "layout": one_of(timing.LAYOUTS),
    "columns?": Positive,
    "zeros?": bool,
    "variant?": one_of(timing.VARIANTS),
}


def _facts(job: Call) -> Facts:
    derived = {"rank": 2 if "columns" in job else 1, "longest": timing.longest_segment(job)}
    dtype = job["variant"] if job.get("variant") in timing.OTHER_DTYPES else "float32"
    return {"zeros": False, "dtype": dtype, **job, **derived}


TIMED = timed_property("segment_reduce", timing.run, timing.job_of, _KEYS, _facts)
