"""What a call holds, and how it is shown and made smaller.

    functions  a list of "P" and "Q"
    dtype      the type that the arguments promote to
    a, x       arrays that broadcast together
    upstream   optional: asks for the gradient in x as well
    form       optional: one of FORMS
    types      optional: for "a", "x" or "out", a type other than `dtype`
    layouts    optional: for "a", "x", "out" or "upstream", as in layouts.py
    repeat     optional: run it again, on a GPU also on a side stream, and compare the bits

Other properties add one key: `law`, `attempt` or `tiles`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases import layouts
from gpucts_reference.formats import FORMATS

ARRAYS = ("a", "x", "upstream")
DIFFERENTIABLE_FORMS = ("function", "special", "method", "in_place")
FORMS = (*DIFFERENTIABLE_FORMS, "out", "special_out", "out_resized", "out_is_a", "out_is_x")
OVERWRITTEN = {"in_place": "a", "out_is_a": "a", "out_is_x": "x"}
NAMES = {"P": "igamma", "Q": "igammac"}


def type_name(call: Call, name: str) -> str:
    return str(call.get("types", {}).get(name, call["dtype"]))


def layout(call: Call, name: str) -> layouts.Layout:
    found: layouts.Layout = call.get("layouts", {}).get(name)
    return found


def shape(call: Call) -> tuple[int, ...]:
    return np.broadcast_shapes(call["a"].shape, call["x"].shape)


def describe(call: Call) -> str:
    title = (
        f"{' and '.join(NAMES[function] for function in call['functions'])}, {FORMATS[call['dtype']].name}"
    )
    parts = [
        _show(name, call[name]) + layouts.describe(layout(call, name)) for name in ARRAYS if name in call
    ]
    if layout(call, "out"):
        parts.append("out" + layouts.describe(layout(call, "out")))
    parts += [f"{key} {call[key]}" for key in call if key not in (*ARRAYS, "functions", "dtype", "layouts")]
    return f"{title}\n" + ("  " if sum(map(len, parts)) < 90 else "\n").join(parts)


def _show(name: str, values: NDArray[Any]) -> str:
    shown = ", ".join(map(str, values.flat[:4])) + ", …" * (values.size > 4)
    return f"{name} [{shown}]" + f" of shape {values.shape}" * (values.ndim != 1 or values.size > 4)


def simpler(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """For calls whose elements are independent."""
    size = shape(call)
    plain = _without(call, "form", "layouts", "repeat")
    if len(mismatch.index) == len(size) and (np.prod(size) > 1 or len(size) > 1):
        yield plain | {
            name: np.broadcast_to(call[name], size)[mismatch.index][None] for name in ARRAYS if name in call
        }
    for axis in range(len(size)):
        yield from _shorter(call, axis, mismatch)
    yield from _one_function(call)
    yield from (_without(call, key) for key in ("upstream", "layouts", "form", "repeat") if key in call)
    for name, current in call.get("layouts", {}).items():
        for other in layouts.simpler(call[name].shape if name in call else size, current):
            yield call | {"layouts": call["layouts"] | {name: other}}
    yield from _rounder(call)


def fewer_rows(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """For calls in which each row is a group of related points."""
    yield from _shorter(call, 0, mismatch)


def fewer_tiles(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from _one_function(call)
    yield from (call | {"tiles": tiles} for tiles in (1, call["tiles"] // 2) if 0 < tiles < call["tiles"])
    yield from _shorter(call, 0, Mismatch(mismatch.quantity, "", index=mismatch.index[1:]))


def _without(call: Call, *keys: str) -> Call:
    return {key: value for key, value in call.items() if key not in keys}


def _one_function(call: Call) -> Iterator[Call]:
    if len(call["functions"]) > 1:
        yield from (call | {"functions": [function]} for function in call["functions"])


def _shorter(call: Call, axis: int, mismatch: Mismatch) -> Iterator[Call]:
    size = shape(call)
    length, after = size[axis], (slice(None),) * (len(size) - axis - 1)
    wrong = mismatch.index[axis] if axis < len(mismatch.index) else 0
    # A fault in the tail of a loop shows at some lengths only, so lengths with the same remainder come too.
    kept = [length % width + extra for width in (8, 64, 1024) for extra in (0, width)]
    parts = [slice(wrong, wrong + 1), slice(wrong + 1), slice(length // 2), slice(length // 2, None)]
    for part in [*parts, *(slice(length - n, None) for n in kept if n < length), slice(-1), slice(1, None)]:
        if 0 < len(range(length)[part]) < length:
            yield call | {
                name: call[name][..., part, *after]
                for name in ARRAYS
                if name in call and call[name].ndim > len(after) and call[name].shape[-1 - len(after)] > 1
            }


def _rounder(call: Call) -> Iterator[Call]:
    for name in ARRAYS:
        if name in call and call[name].size == 1 and type_name(call, name) in FORMATS:
            narrowest = min(FORMATS[type_name(call, name)], FORMATS[call["dtype"]], key=lambda f: f.precision)
            for text in ("1", *(f"{call[name].item():.{digits}g}" for digits in (1, 2, 3, 5))):
                rounder = np.full_like(call[name], narrowest.round(float(text)))
                if len(str(rounder.flat[0])) < len(str(call[name].flat[0])):
                    yield call | {name: rounder}
