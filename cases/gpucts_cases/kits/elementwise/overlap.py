"""Calls whose `out` shares a buffer with an argument. torch must raise a clear error, or else be right.

They are tiled calls. `shares` names the argument, and `in_buffer` holds its layout and then that of `out`.
"""

import numpy as np

from gpucts.host import Call, Observation
from gpucts.subsystem import Array
from gpucts.verdict import Verdict
from gpucts_cases import layouts
from gpucts_cases.kits import operators
from gpucts_cases.kits.elementwise import families, judge
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_cases.kits.shapes import require
from gpucts_reference.formats import FORMATS

_KINDS = ("contiguous", "transposed", "sliced")


def _shape(call: Call) -> tuple[int, int]:
    return call["tiles"], call[call["shares"]].size


def _places(call: Call) -> list[Array]:
    """Returns the position in the buffer of each element of the argument, and of each element of `out`."""
    rows, columns = np.ogrid[: _shape(call)[0], : _shape(call)[1]]
    return [
        one["offset"] + rows * one["strides"][0] + columns * one["strides"][1] for one in call["in_buffer"]
    ]


def kind(call: Call) -> str | None:
    """Returns how `out` overlaps the argument: "none", "same", "dense" or "strided"."""
    if "shares" not in call:
        return None
    source, out = _places(call)
    if np.array_equal(source, out):
        return "same"
    taken = np.zeros(max(source.max(), out.max()) + 1, dtype=bool)
    taken[source] = True
    if not taken[out].any():
        return "none"
    return "dense" if all(np.ptp(places) < places.size for places in (source, out)) else "strided"


def check(call: Call) -> None:
    """Raises ValueError if a stored call is malformed."""
    require(
        len(call["in_buffer"]) == 2 and len(call["functions"]) == 1,
        "an overlap takes one function and two layouts",
    )
    require(call["tiles"] * call[call["shares"]].size <= 2**24, "an overlap takes at most 2^24 elements")
    for layout in call["in_buffer"]:
        misfit = layouts.misfit(np.broadcast_to(0, _shape(call)), layout, writable=True)
        require(not misfit, f"a layout in the buffer {misfit}")


def generate(operator: Operator, seed: int) -> Call:
    rng = np.random.default_rng(seed)
    shape = int(rng.choice([1, 5, 600])), int(rng.choice([2, 7, 64]))
    dtype = str(rng.choice(["float32", "float64"]))
    two_kinds = rng.choice(_KINDS, 2) if rng.random() < 0.5 else [rng.choice(_KINDS)] * 2
    in_buffer = []
    for wanted in two_kinds:
        strides = layouts.strides_of(shape, layouts.make(shape, [wanted], np.random.default_rng(seed)))
        offsets = [0, 0, 1, *strides, strides[0] * (shape[0] // 2), strides[0] * shape[0]]
        in_buffer.append({"strides": strides, "offset": int(rng.choice(offsets))})
    points = families.sample(operator, ["moderate"], shape[1], FORMATS[dtype], rng)
    call = {"functions": [str(rng.choice([*operator.functions]))], "dtype": dtype, "tiles": shape[0]}
    call |= dict(zip(operator.domains, points, strict=True))
    return call | {"shares": str(rng.choice([*operator.domains])), "in_buffer": in_buffer}


def judge_overlap(operator: Operator, call: Call, seen: Observation, verdict: Verdict) -> None:
    verdict.cover("overlapping out")
    operators.judge_refusal(seen, verdict, required=False)
    if "message" in seen:
        verdict.count(1, None)
    else:
        judge.tiled(operator, call, seen, verdict)
