"""segment_reduce's coverage goals: the kinds of input that a full run must check."""

import math
from collections.abc import Iterator

import numpy as np

from gpucts.host import Call
from gpucts_cases import layouts
from gpucts_cases.segment_reduce import calls
from gpucts_reference.segment_reduce import Reduction
from gpucts_reference.segment_reduce.geometry import Array

LONGEST = 100_000
EXTENTS = ("length", "count", "inner", "rows")
"""A segment's length, the number of segments in a row, and the sizes after and before the reduced axis."""

REGIMES = (
    *(f"rank {rank}, axis {axis}" for rank in range(1, 5) for axis in range(rank)),
    *(f"{name} {dtype}" for name in ("lengths", "offsets") for dtype in ("int32", "int64")),
    *(f"{name} {kind}" for name in ("data", "index", "upstream") for kind in layouts.KINDS),
    *(f"{extent} {size}" for extent in EXTENTS for size in ("zero", *layouts.WIDTHS, "longest")),
    *("negative axis", "initial", "unsafe", "partial cover", "lengths and offsets"),
    *("nan", "infinity", "negative zero", "subnormal", "top binade", "ties"),
)

_SIZES = {0: "zero", LONGEST: "longest"} | {
    size: layouts.boundary(size) for size in layouts.boundary_sizes(LONGEST)
}


def reached(call: Call, reduction: Reduction, strong: Array) -> Iterator[str]:
    """Yields the goals that a call meets. `strong` marks the output elements that had a tight tolerance."""
    if strong.size and not strong.any():
        return
    shape, axis, index = call["data"].shape, calls.axis(call), calls.index_name(call)
    segments, fmt = reduction.segments, reduction.fmt
    yield f"rank {len(shape)}, axis {axis}"
    yield f"{index} {call[index].dtype}"
    for role, name in {"data": "data", "index": index, "upstream": "upstream"}.items():
        if name in call:
            yield from (
                f"{role} {kind}" for kind in layouts.kinds(call[name].shape, calls.layout(call, name))
            )

    kept = segments.totals(strong)
    lengths = np.flatnonzero(np.bincount(segments.lengths[kept])).tolist()
    sizes = (lengths, [strong.shape[axis]], [math.prod(shape[axis + 1 :])], [math.prod(shape[:axis])])
    for extent, seen in zip(EXTENTS, sizes, strict=True):
        yield from {f"{extent} {_SIZES[size]}" for size in seen if size in _SIZES}

    terms = reduction.terms if kept.all() else reduction.terms[segments.spread(kept)]
    magnitudes = np.abs(terms)
    holds = {
        "negative axis": call.get("axis", 0) < 0,
        "initial": "initial" in call,
        "unsafe": call.get("unsafe"),
        "partial cover": reduction.terms.size < call["data"].size,
        "lengths and offsets": "lengths" in call and "offsets" in call,
        "nan": np.isnan(terms).any(),
        "infinity": np.isinf(terms).any(),
        "negative zero": (np.signbit(terms) & (terms == 0)).any(),
        "subnormal": ((magnitudes > 0) & (magnitudes < fmt.smallest_normal)).any(),
        "top binade": ((magnitudes > fmt.largest / 2) & (magnitudes <= fmt.largest)).any(),
        "ties": "upstream" in call
        and reduction.name in ("max", "min")
        and (reduction.gradient_divisors > 1).any(),
    }
    yield from (name for name in holds if holds[name])
