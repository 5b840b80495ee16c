"""Memory layouts as plain data, and the sizes at which GPU kernels change behaviour. No torch is needed.

A layout is `{"strides": [...], "offset": n}`, in elements, or None for a fresh contiguous tensor. It stays
valid when axes get shorter. `tensors.Placed` builds the tensor.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

Layout = dict[str, Any] | None

KINDS = ("contiguous", "transposed", "sliced", "expanded", "offset", "free_stride")
"""A tensor of the kind "free_stride" is contiguous, but has an unusual stride on an axis of size 1."""

WIDTHS = {
    "vector": (4, 8, 16),
    "warp": (32,),
    "wavefront": (64,),
    "block": (128, 256, 512, 1024),
    "tile": (2048, 4096, 8192, 16384, 32768, 65536),
}
_BOUNDARIES = {width + step: name for name in WIDTHS for width in WIDTHS[name] for step in (-1, 0, 1)}


def boundary_sizes(limit: int) -> list[int]:
    """Returns each of `WIDTHS` and its two neighbours, up to `limit`."""
    return [size for size in _BOUNDARIES if size <= limit]


def boundary(size: int) -> str | None:
    """Returns the name of the width that `size` is at or next to, if any."""
    return _BOUNDARIES.get(size)


def sizes(limit: int, least: int = 0) -> st.SearchStrategy[int]:
    """Draws sizes from `least` to `limit`: tiny ones, those around a width, and arbitrary ones."""
    tiny = st.integers(least, min(limit, least + 6))
    edges = [size for size in boundary_sizes(limit) if size >= least]
    return st.one_of(tiny, st.sampled_from(edges), st.integers(least, limit)) if edges else tiny


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """Returns strides without gaps. `order` lists the axes from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


def strides_of(shape: Sequence[int], layout: Layout) -> list[int]:
    return list(layout["strides"]) if layout else dense_strides(shape)


def is_contiguous(shape: Sequence[int], layout: Layout) -> bool:
    """Agrees with torch's `is_contiguous()`, which ignores the stride of an axis of size 1."""
    axes = zip(shape, strides_of(shape, layout), dense_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in axes)


def kinds(shape: Sequence[int], layout: Layout) -> set[str]:
    """Returns those of `KINDS` that describe this layout."""
    if not layout or 0 in shape:
        return {"contiguous"}
    axes = list(zip(shape, layout["strides"], dense_strides(shape), strict=True))
    moving = [(size, stride) for size, stride, _ in axes if size > 1 and stride]
    steps = [stride for _, stride in moving]
    holds = {
        "transposed": steps != sorted(steps, reverse=True),
        "sliced": sum((size - 1) * stride for size, stride in moving)
        >= math.prod(size for size, _ in moving),
        "expanded": any(size > 1 and not stride for size, stride, _ in axes),
        "offset": layout["offset"] > 0,
        "free_stride": any(size == 1 and stride != dense for size, stride, dense in axes),
    }
    return {kind for kind in holds if holds[kind]} or {"contiguous"}


def make(shape: Sequence[int], wanted: Sequence[str], rng: np.random.Generator) -> Layout:
    """Returns a random layout of the `wanted` kinds, as far as `shape` allows them."""
    rank, offset = len(shape), int(rng.choice([1, 2, 3, 5, 8])) if "offset" in wanted else 0
    order = list(range(rank))
    while "transposed" in wanted and rank > 1 and order == sorted(order):
        order = rng.permutation(rank).tolist()
    stored, steps = list(shape), [1] * rank
    expanded = int(rng.integers(rank)) if "expanded" in wanted and rank else None
    if expanded is not None:
        stored[expanded] = 1
    if "sliced" in wanted and rank:
        axis = int(rng.integers(rank))
        if axis == order[0] or rng.random() < 0.5:
            steps[axis] = 2
            stored[axis] *= 2
        else:
            stored[axis] += int(rng.integers(1, min(stored[axis], 3) + 2))
    strides = [stride * step for stride, step in zip(dense_strides(stored, order), steps, strict=True)]
    for axis in range(rank):
        if axis == expanded:
            strides[axis] = 0
        elif shape[axis] == 1 and "free_stride" in wanted:
            strides[axis] = int(rng.choice([free for free in (0, 1, 2, 3, 7) if free != strides[axis]]))
    return {"strides": strides, "offset": offset} if offset or strides != dense_strides(shape) else None


def wanted_kinds(*, writable: bool = False) -> st.SearchStrategy[list[str]]:
    """Draws one or two kinds for `make`. A tensor that is written to cannot be expanded."""
    names = [kind for kind in KINDS if not (writable and kind == "expanded")]
    return st.lists(st.sampled_from(names), min_size=1, max_size=2)


def layouts(shape: Sequence[int], *, writable: bool = False) -> st.SearchStrategy[Layout]:
    generators = st.integers(0, 2**16).map(np.random.default_rng)
    return st.builds(make, st.just(shape), wanted_kinds(writable=writable), generators)


def conform(values: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Returns `values` as a tensor in this layout holds them: an expanded axis repeats its first entry."""
    if not layout or all(layout["strides"]):
        return values
    stored = tuple(slice(None) if stride else slice(1) for stride in layout["strides"])
    return np.broadcast_to(values[stored], values.shape).copy()


def misfit(values: NDArray[Any], layout: Layout, *, writable: bool = False) -> str | None:
    """Returns why no tensor can hold `values` in this layout, or None if one can."""
    if not layout:
        return None
    if len(layout["strides"]) != values.ndim:
        return f"has {len(layout['strides'])} strides for {values.ndim} dimensions"
    span = 1
    for stride, size in sorted(zip(layout["strides"], values.shape, strict=True)):
        if size > 1 and values.size and stride < span and (stride or writable):
            return "puts two elements in one place"
        span += max(size - 1, 0) * stride
    if layout["offset"] + max([span, *layout["strides"]]) > 16 * values.size + 2**26:
        return "spreads over far more memory than the tensor has elements"
    if not np.array_equal(conform(values, layout), values, equal_nan=True):
        return "expands an axis along which the values differ"
    return None


def simpler(shape: Sequence[int], layout: Layout) -> Iterator[Layout]:
    """Yields simpler layouts for a shrinker to try. Each can hold whatever `layout` holds."""
    if not layout:
        return
    yield None
    strides = layout["strides"]
    if layout["offset"]:
        yield {"strides": strides, "offset": 0}
    packed = dense_strides(shape, sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    for factor in (1, 2):
        smaller = [factor * tight if stride else 0 for tight, stride in zip(packed, strides, strict=True)]
        if sum(smaller) < sum(strides):
            yield {"strides": smaller, "offset": layout["offset"]}


def describe(layout: Layout) -> str:
    """Returns a suffix for a tensor's description, which is empty for the default layout."""
    return f" (strides {layout['strides']}, offset {layout['offset']})" if layout else ""
