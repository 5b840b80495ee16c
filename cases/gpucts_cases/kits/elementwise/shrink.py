"""Shrinks a failing call: first to fewer elements and functions, then to fewer options and rounder values."""

from collections.abc import Iterator

import numpy as np

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases import layouts
from gpucts_cases.kits.elementwise.conventions import each_function
from gpucts_cases.kits.elementwise.operator import Operator, type_name
from gpucts_cases.kits.shapes import without
from gpucts_reference.formats import FORMATS


def simpler(operator: Operator, call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """Shrinks a call whose elements are independent of each other."""
    size = operator.shape(call)
    plain = without(call, "form", "layouts", "repeat")
    if len(mismatch.index) == len(size) and (np.prod(size) > 1 or len(size) > 1):
        # A scalar that became a vector would promote differently.
        names = [name for name in operator.arrays(call) if call[name].ndim or "types" not in call]
        yield plain | {name: np.broadcast_to(call[name], size)[mismatch.index][None] for name in names}
    for axis in range(len(size)):
        yield from _shorter(operator, call, axis, mismatch)
    yield from each_function(call)
    yield from (without(call, key) for key in ("upstream", "layouts", "form", "repeat") if key in call)
    for name, current in call.get("layouts", {}).items():
        for other in layouts.simpler(call[name].shape if name in call else size, current):
            yield call | {"layouts": call["layouts"] | {name: other}}
    yield from _rounder(operator, call)


def fewer_rows(operator: Operator, call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """Shrinks a call in which each row is a group of points that must stay together."""
    yield from _shorter(operator, call, 0, mismatch)


def fewer_tiles(operator: Operator, call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from each_function(call)
    yield from (call | {"tiles": tiles} for tiles in (1, call["tiles"] // 2) if 0 < tiles < call["tiles"])
    yield from _shorter(operator, call, 0, Mismatch(mismatch.quantity, "", index=mismatch.index[1:]))


def _shorter(operator: Operator, call: Call, axis: int, mismatch: Mismatch) -> Iterator[Call]:
    """Yields the call with only a slice of one axis of the broadcast shape."""
    size = operator.shape(call)
    length, axes_after = size[axis], len(size) - axis - 1
    wrong = mismatch.index[axis] if axis < len(mismatch.index) else 0
    parts = [slice(wrong, wrong + 1), slice(wrong + 1), slice(length // 2), slice(length // 2, None)]
    # A bug in the tail of a loop shows only at some lengths, so also try lengths with the same remainder.
    same_remainder = [length % width + extra for width in (8, 64, 1024) for extra in (0, width)]
    parts += [slice(length - kept, None) for kept in same_remainder if kept < length]
    parts += [slice(-1), slice(1, None)]
    having_axis = [
        name
        for name in operator.arrays(call)
        if call[name].ndim > axes_after and call[name].shape[-1 - axes_after] > 1
    ]
    for part in parts:
        if 0 < len(range(length)[part]) < length:
            index = (..., part, *[slice(None)] * axes_after)
            yield call | {name: call[name][index] for name in having_axis}


def _rounder(operator: Operator, call: Call) -> Iterator[Call]:
    """Yields the call with a single-element array rounded to fewer digits."""
    for name in operator.arrays(call):
        if call[name].size == 1 and type_name(call, name) in FORMATS:
            narrowest = min(FORMATS[type_name(call, name)], FORMATS[call["dtype"]], key=lambda f: f.precision)
            for text in ("1", *(f"{call[name].item():.{digits}g}" for digits in (1, 2, 3, 5))):
                rounder = np.full_like(call[name], narrowest.round(float(text)))
                if len(str(rounder.flat[0])) < len(str(call[name].flat[0])):
                    yield call | {name: rounder}
