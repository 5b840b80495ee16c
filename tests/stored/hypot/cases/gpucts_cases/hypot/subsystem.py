from collections.abc import Iterator

from gpucts.host import Call, Observation
from gpucts.regions import Fact
from gpucts.subsystem import Property, Subsystem, Support
from gpucts.verdict import Mismatch, Verdict
from gpucts_reference import hypot
from gpucts_reference.formats import FORMATS


def judge(call: Call, observation: Observation, verdict: Verdict) -> None:
    x, y = call["x"], call["y"]
    allowed = hypot.allowed(x, y, FORMATS[x.dtype.name])
    verdict.within("length", observation["length"], allowed, {"x": x, "y": y}, inputs={"x": x, "y": y})
    verdict.reach("past a warp" if x.size > 32 else "within a warp")


def halves(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    middle = call["x"].size // 2
    for part in (slice(middle), slice(middle, None)) if middle else ():
        yield {"x": call["x"][part], "y": call["y"][part]}


VALUES = Property(
    name="values",
    run="gpucts_cases.hypot.device:evaluate",
    judge=judge,
    describe=lambda call: f"hypot, {call['x'].dtype}\nx {call['x'][:8]}  y {call['y'][:8]}",
    simpler=halves,
    facts=lambda call: {"dtype": call["x"].dtype.name, "size": call["x"].size},
    ask_cpu=True,
)

SUBSYSTEM = Subsystem(
    name="hypot",
    properties=[VALUES],
    survey=lambda device, probe: Support(can=["values"], regimes=["within a warp", "past a warp"]),
    facts={
        "dtype": Fact(str, "the inputs' type"),
        "size": Fact(float, "the number of elements"),
        "x": Fact(float, "an element's first argument"),
        "y": Fact(float, "its second"),
    },
)
