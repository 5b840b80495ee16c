"""Checks what each kernel returned. The math functions have a tolerance, and all else must be exact."""

import numpy as np
from numpy.typing import ArrayLike

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.toolchain.worker.kernels import COLUMNS, MATH_FUNCTIONS, dtypes_of
from gpucts_reference import elementary
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.interval import Floats, Interval

COVERAGE_GOALS = ("subnormal argument", "subnormal result", "overflow", "invalid argument")


def value_of(bits: ArrayLike, dtype: str) -> Floats:
    """Returns the float16 or bfloat16 values that have these bits."""
    words = np.asarray(bits, np.uint32)
    with np.errstate(invalid="ignore"):
        values = words.astype(np.uint16).view(np.float16) if dtype == "float16" else (words << 16).view("f4")
        return values.astype(np.float64)


def values(call: Call, observation: Observation, verdict: Verdict) -> None:
    kernel, fmt = call["kernel"], FORMATS[call["dtype"]]
    inputs = {name: fmt.round(call[name]).astype(np.float64) for name in "xy" if name in call}
    x, got = inputs["x"], observation["result"]
    allowed = _allowed(kernel, observation["backend"], fmt, x, inputs.get("y", np.zeros_like(x)))
    if kernel.startswith("to_"):
        got = value_of(got, kernel.removeprefix("to_"))
    checked = verdict.within("result", got, allowed, inputs, inputs=inputs)
    if kernel in MATH_FUNCTIONS:
        goals = {
            "subnormal argument": (x != 0) & (np.abs(x) < fmt.smallest_normal),
            "subnormal result": (allowed.value != 0) & (np.abs(allowed.value) < fmt.smallest_normal),
            "overflow": np.isinf(allowed.value) & np.isfinite(x) & (x > 1),
            "invalid argument": allowed.nan & ~np.isnan(x),
        }
        for goal, reached in goals.items():
            verdict.reach(goal, int(np.count_nonzero(reached & checked)))


def code_object(call: Call, observation: Observation, verdict: Verdict) -> None:
    verdict.equal("architecture", observation["architecture"], call["architecture"])
    verdict.equal("dtypes", observation["dtypes"], dtypes_of(call["kernel"]))
    verdict.count(1, "modules compiled only")


def _allowed(kernel: str, backend: str, fmt: Format, x: Floats, y: Floats) -> Interval:
    if kernel in MATH_FUNCTIONS:
        return elementary.allowed(kernel, backend, fmt, *((x, y) if kernel == "pow" else (x,)))
    if kernel.startswith("to_"):
        return Interval.exactly(FORMATS[kernel.removeprefix("to_")].round(x))
    if kernel.startswith("from_"):
        return Interval.exactly(value_of(x, kernel.removeprefix("from_")))
    return Interval.exactly(fmt.round(_construct(kernel, fmt, x, y)))


def _construct(kernel: str, fmt: Format, x: Floats, y: Floats) -> ArrayLike:
    """Computes in NumPy what a kernel of `kernels.CONSTRUCTS` returns."""
    if kernel == "static_scalars":
        return np.select([x < 0, x >= 20], [fmt.eps, 1 / 3], 0.5**x)
    if kernel == "const_pointers":
        terms = [np.where((y >= 2) & (number == 5), x, number) for number in range(1, 10)]
        return sum(term * x ** np.where(y % 2, place, 8 - place) for place, term in enumerate(terms))
    return 1 / (1 + x + COLUMNS * y)
