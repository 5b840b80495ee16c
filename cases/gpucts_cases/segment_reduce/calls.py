"""The format of a call, and what follows from it.

reduce, dtype, data      always
lengths, offsets         one or both; offsets win
axis, initial, unsafe    where they are passed
upstream                 the gradient of the output, where the backward pass is run
step                     a small change of the data, for finite differences and higher derivatives
feature                  the unsupported feature that is asked for
tiles                    how often the device repeats the call's arrays along their first axis
index_on_cpu, cpu_only   in invalid calls: the index is on the wrong device; too wild for a GPU
once                     the call is not run again to compare bits
layouts                  by the name of the array; see layouts.py
"""

import math
from typing import Any

import numpy as np

from gpucts_cases import layouts
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES, Reduction, offsets_of
from gpucts_reference.segment_reduce_geometry import Array

Call = dict[str, Any]

ARRAYS = ("data", "lengths", "offsets", "upstream", "step")


def index_name(call: Call) -> str:
    return "offsets" if "offsets" in call else "lengths"


def offsets(call: Call) -> Array:
    return np.asarray(call["offsets"], np.int64) if "offsets" in call else offsets_of(call["lengths"])


def axis(call: Call) -> int:
    return int(call[index_name(call)].ndim - 1)


def layout(call: Call, name: str) -> layouts.Layout:
    found: layouts.Layout = call.get("layouts", {}).get(name)
    return found


def reduction(call: Call) -> Reduction:
    return Reduction(call["reduce"], call["data"], offsets(call), FORMATS[call["dtype"]], call.get("initial"))


def is_huge(call: Call) -> bool:
    return bool(call["data"].size * call["tiles"] > 2**31)


def stride_excess(call: Call, name: str) -> int:
    """By how much the reduced axis of a contiguous array overstates its stride, where rows follow it.

    Only an axis of size 1 can do that. A kernel that trusts the stride then misses every row but the first.
    """
    if name not in call:
        return 0
    shape, at = call[name].shape, axis(call)
    if 0 in shape or math.prod(shape[:at]) < 2 or not layouts.is_contiguous(shape, layout(call, name)):
        return 0
    return layouts.strides_of(shape, layout(call, name))[at] - layouts.dense_strides(shape)[at]


def greatest_excess(call: Call, name: str) -> int:
    """The most that keeps such a kernel within the sentinels. Past the gradient there are none."""
    return 0 if name == "data" and "upstream" in call else 8


def flaw(call: Call) -> str:
    """Why the call is invalid, or "none"."""
    if call["reduce"] not in IDENTITIES:
        return "unknown_reduction"
    if index_name(call) not in call:
        return "no_index"
    index, shape = call[index_name(call)], call["data"].shape
    if call.get("index_on_cpu"):
        return "index_on_cpu"
    if index.dtype.kind == "f":
        return "float_index"
    if not 1 <= index.ndim <= len(shape):
        return "index_rank"
    if call.get("axis", 0) not in (axis(call), axis(call) - len(shape)):
        return "wrong_axis"
    if index.shape[:-1] != shape[: axis(call)]:
        return "leading_dimensions"
    size = shape[axis(call)]
    if "offsets" in call:
        if not index.shape[-1]:
            return "no_offsets"
        if (index < 0).any() or (index > size).any():
            return "offsets_outside"
        return "offsets_fall" if (np.diff(index) < 0).any() else "none"
    if (index < 0).any():
        return "negative_length"
    total = index.sum(axis=-1)
    if (total > size).any() or ((total < size).any() and not call.get("unsafe")):
        return "lengths_sum"
    return "lengths_wrap" if (index > size).any() else "none"


def _show(name: str, array: Array) -> str:
    kind = " int32" * (array.dtype == np.int32)
    if not 0 < array.size <= 24:
        first = ", ".join(f"{value:.4g}" for value in array.ravel()[:6].tolist())
        return f"{name}{kind} of shape {list(array.shape)}" + f": {first}, ..." * bool(first)
    text = np.array2string(
        array, 10**6, separator=", ", formatter={"all": lambda v: str(v).removesuffix(".0")}
    )
    return f"{name}{kind} {' '.join(text.split())}"


def describe(call: Call) -> str:
    direction = "backward" if "upstream" in call else "forward"
    parts = [
        _show(name, call[name]) + layouts.describe(layout(call, name)) for name in ARRAYS if name in call
    ]
    unlisted = (*ARRAYS, "reduce", "dtype", "layouts", "once")
    parts += [f"{key} {call[key]}" for key in call if key not in unlisted]
    separator = "  " if sum(map(len, parts)) < 90 else "\n"
    return f"segment_reduce {call['reduce']}, {direction}, {call['dtype']}\n" + separator.join(parts)
