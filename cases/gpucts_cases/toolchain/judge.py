"""What each kernel must return. Only the math functions have a tolerance."""

import numpy as np
from numpy.typing import ArrayLike

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.toolchain.worker.kernels import COLUMNS, MATH_FUNCTIONS, dtypes_of
from gpucts_reference import elementary
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.interval import Floats, Interval

REGIMES = ("subnormal argument", "subnormal result", "overflow", "invalid argument")


def value_of(bits: ArrayLike, short: str) -> Floats:
    """The float16 or bfloat16 values with these bits."""
    words = np.asarray(bits, np.uint32)
    with np.errstate(invalid="ignore"):
        values = words.astype(np.uint16).view(np.float16) if short == "float16" else (words << 16).view("f4")
        return values.astype(np.float64)


def values(call: Call, observation: Observation, verdict: Verdict) -> None:
    kernel, form = call["kernel"], FORMATS[call["dtype"]]
    inputs = {name: form.round(call[name]).astype(np.float64) for name in "xy" if name in call}
    x, got = inputs["x"], observation["result"]
    allowed = _allowed(kernel, observation["backend"], form, x, inputs.get("y", np.zeros_like(x)))
    if kernel.startswith("to_"):
        got = value_of(got, kernel.removeprefix("to_"))
    judged = verdict.within("result", got, allowed, inputs, inputs=inputs)
    if kernel in MATH_FUNCTIONS:
        subnormal = [(v != 0) & (np.abs(v) < form.smallest_normal) for v in (x, allowed.value)]
        overflow = np.isinf(allowed.value) & np.isfinite(x) & (x > 1)
        for regime, reached in zip(REGIMES, (*subnormal, overflow, allowed.nan & ~np.isnan(x)), strict=True):
            verdict.reach(regime, int(np.count_nonzero(reached & judged)))


def code_object(call: Call, observation: Observation, verdict: Verdict) -> None:
    verdict.equal("architecture", observation["architecture"], call["architecture"])
    verdict.equal("dtypes", observation["dtypes"], dtypes_of(call["kernel"]))
    verdict.count(1, "modules compiled only")


def _allowed(kernel: str, backend: str, form: Format, x: Floats, y: Floats) -> Interval:
    if kernel in MATH_FUNCTIONS:
        return elementary.allowed(kernel, backend, form, *((x, y) if kernel == "pow" else (x,)))
    if kernel.startswith("to_"):
        return Interval.exactly(FORMATS[kernel.removeprefix("to_")].round(x))
    if kernel.startswith("from_"):
        return Interval.exactly(value_of(x, kernel.removeprefix("from_")))
    return Interval.exactly(form.round(_construct(kernel, form, x, y)))


def _construct(kernel: str, form: Format, x: Floats, y: Floats) -> ArrayLike:
    if kernel == "static_scalars":
        return np.select([x < 0, x >= 20], [form.eps, 1 / 3], 0.5**x)
    if kernel == "const_pointers":
        terms = [np.where((y >= 2) & (number == 5), x, number) for number in range(1, 10)]
        return sum(term * x ** np.where(y % 2, place, 8 - place) for place, term in enumerate(terms))
    return 1 / (1 + x + COLUMNS * y)
