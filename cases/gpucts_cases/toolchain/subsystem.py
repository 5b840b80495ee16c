from collections.abc import Iterator

import numpy as np

from gpucts.devices import Device
from gpucts.host import Call, Observation, Unsupported
from gpucts.regions import Fact
from gpucts.subsystem import Prober, Property, Subsystem, Support
from gpucts.verdict import Mismatch, Verdict, show_number
from gpucts.workers import WorkerSpec
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.toolchain import expected
from gpucts_cases.toolchain.device import compile_for_amd, evaluate, identify
from gpucts_cases.toolchain.kernels import MATH_FUNCTIONS, dtypes_of
from gpucts_reference.formats import FORMATS

_SHOWN = 4
_REGIMES = ("subnormal argument", "subnormal result", "overflow", "invalid argument")


def judge_values(call: Call, observation: Observation, verdict: Verdict) -> None:
    kernel, form = call["kernel"], FORMATS[call["dtype"]]
    inputs = {name: form.round(call[name]).astype(np.float64) for name in "xy" if name in call}
    x, got = inputs["x"], observation["result"]
    allowed = expected.allowed(kernel, observation["backend"], form, x, inputs.get("y", np.zeros_like(x)))
    if kernel.startswith("to_"):
        got = expected.value_of(got, kernel.removeprefix("to_"))
    verdict.within("result", got, allowed, inputs, inputs=inputs)
    if kernel in MATH_FUNCTIONS:
        subnormal = [(v != 0) & (np.abs(v) < form.smallest_normal) for v in (x, allowed.value)]
        overflow = np.isinf(allowed.value) & np.isfinite(x) & (x > 1)
        for regime, reached in zip(_REGIMES, (*subnormal, overflow, allowed.nan & ~np.isnan(x)), strict=True):
            verdict.reach(regime, int(np.count_nonzero(reached & ~allowed.weak)))


def describe_values(call: Call) -> str:
    count = len(call["x"])
    columns = [
        f"{name} [{', '.join(map(show_number, call[name][:_SHOWN]))}]" for name in "xy" if name in call
    ]
    more = f"  and {count - _SHOWN} more" * (count > _SHOWN)
    return f"runtime-compiled {call['kernel']}, {call['dtype']}\n{'  '.join(columns)}{more}"


def fewer_points(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """The wrong element alone or, if its place matters, all up to it."""
    (wrong,) = mismatch.index or (0,)
    for start in dict.fromkeys((wrong, 0)):
        if wrong + 1 - start < len(call["x"]):
            yield call | {name: call[name][start : wrong + 1] for name in "xy" if name in call}


def judge_code_object(call: Call, observation: Observation, verdict: Verdict) -> None:
    verdict.equal("architecture", observation["architecture"], call["architecture"])
    verdict.equal("dtypes", observation["dtypes"], dtypes_of(call["kernel"]))
    verdict.count(1, "modules compiled only")


VALUES = Property(
    name="values",
    run=evaluate,
    judge=judge_values,
    worker=lambda call: WorkerSpec(ONE_STREAM),
    describe=describe_values,
    simpler=fewer_points,
    facts=lambda call: {"kernel": call["kernel"], "dtype": call["dtype"]},
)

COMPILES = Property(
    name="compiles",
    run=compile_for_amd,
    judge=judge_code_object,
    describe=lambda call: f"{call['kernel']} for {call['architecture']}, compile-only",
    facts=lambda call: {"kernel": call["kernel"], "architecture": call["architecture"]},
)


def survey(device: Device, probe: Prober) -> Support:
    has_card = device.backend != "cpu" and not device.stand_in
    backend = "cuda" if device.backend == "cuda" else "rocm"
    if backend == "cuda" and not has_card:
        return Support("kernels do not run on a stand-in, and only hiprtc is checked without a card")
    try:
        findings = probe(identify, {"backend": backend})
    except Unsupported as reason:
        return Support(str(reason) if has_card else f"there is no card, and {reason}")
    if has_card:
        cannot = {"compile-only": "not needed, as the kernels run on this card"}
        return Support(can=["kernels"], cannot=cannot, findings=findings, regimes=_REGIMES)
    return Support(
        can=["compile-only"],
        cannot={"kernels": "there is no card to run them on"},
        stand_in=f"compile-only ({device.stand_in or 'no card'})",
        findings=findings,
    )


SUBSYSTEM = Subsystem(
    name="toolchain",
    properties=[VALUES, COMPILES],
    survey=survey,
    facts={
        "kernel": Fact(str, "the construct, conversion or math function"),
        "dtype": Fact(str, "the precision in which it runs"),
        "architecture": Fact(str, "the target of a compile-only call"),
        "x": Fact(float, "an element's first argument"),
        "y": Fact(float, "its second"),
    },
    needs_torch=False,
)
