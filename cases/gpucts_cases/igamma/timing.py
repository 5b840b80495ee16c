"""The property that times igamma and igammac."""

from gpucts.regions import Fact
from gpucts_cases.igamma.worker import timing
from gpucts_cases.kits.shapes import FloatName, one_of
from gpucts_cases.kits.timing import timed_property

TIMED_FACTS = {"branch": Fact(str, f"the method that a timed job uses: {', '.join(timing.BRANCHES)}")}
_KEYS = {"function": one_of(timing.FUNCTIONS), "branch": one_of(timing.BRANCHES), "dtype": FloatName}
TIMED = timed_property("igamma", timing.run, timing.job_of, _KEYS)
