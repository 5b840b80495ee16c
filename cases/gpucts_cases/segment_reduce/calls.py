"""The keys of segment_reduce's calls, their validation, and how a call is described."""

import math

import numpy as np

from gpucts.host import Call
from gpucts.subsystem import Array
from gpucts_cases import layouts
from gpucts_cases.kits import modes
from gpucts_cases.kits.shapes import FloatName, Positive, layouts_of, one_of, require, require_tiles, shape
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES, Reduction, offsets_of

ARRAYS = ("data", "lengths", "offsets", "upstream", "step")
FEATURES = ("integer_data", "second_derivative", "forward_mode")


def _check_arrays(call: Call) -> None:
    for name, given_layout in call.get("layouts", {}).items():
        misfit = layouts.misfit(call[name], given_layout) if name in call else "belongs to no array"
        require(not misfit, f"the layout of {name} {misfit}")
    if call["dtype"] not in FORMATS:
        return
    for name in {"data", "upstream", "initial"} & call.keys():
        held = np.array_equal(FORMATS[call["dtype"]].round(call[name]), call[name], equal_nan=True)
        require(held, f"{name} holds a value that {call['dtype']} cannot represent")


def _check_invalid(call: Call) -> None:
    _check_arrays(call)
    require(
        flaw(call) != "none" and not call.get("unsafe"),
        "the call is valid or unsafe, so torch need not reject it",
    )


def _check_valid(call: Call) -> None:
    _check_arrays(call)
    require(flaw(call) == "none", f"the call is invalid: {flaw(call)}")
    require(stays_in_our_buffers(call), "the stride of its size-1 axis could send a kernel out of bounds")
    for name, right in {"upstream": output_shape(call), "step": call["data"].shape}.items():
        require(name not in call or call[name].shape == right, f"{name} must have the shape {right}")
    require(call.get("feature") != "second_derivative" or "upstream" in call, "upstream is missing")


# If both are given, torch uses offsets and ignores lengths.
# "upstream" is the gradient of the output, and asks for the backward pass.
_ANY = {"reduce": str, "dtype": FloatName, "data": Array, "lengths?": Array, "offsets?": Array}
_ANY |= {"axis?": int, "initial?": float, "unsafe?": bool, "layouts?": layouts_of(ARRAYS[:4])}
_VALID = _ANY | {"once?": bool}  # "once" leaves out the repetitions that compare bits
_TRACED = {"mode?": one_of(modes.WITHOUT_DATA)}
_FEATURE = {"feature": one_of(FEATURES), "dtype": one_of(["float64", "int32", "int64"]), "step": Array}

VALID = shape(_VALID | {"upstream?": Array} | modes.KEYS, _check_valid, modes.check_call)
INVALID = shape(_ANY | {"index_on_cpu?": bool, "cpu_only?": bool} | _TRACED, _check_invalid)
"""The key "cpu_only" marks a call that would go out of bounds if a kernel accepted it."""
DIFFERENCES = shape(_VALID | {"upstream": Array, "step": Array}, _check_valid)
"""The key "step" holds a small change of the data."""
FEATURE = shape(_VALID | {"upstream?": Array} | _FEATURE | _TRACED, _check_valid)
TILED = shape(
    _VALID | {"upstream?": Array, "tiles": Positive},  # repeats on the device, along the first axis
    _check_valid,
    lambda call: require_tiles(call["tiles"], call["data"].size),
)


def index_name(call: Call) -> str:
    return "offsets" if "offsets" in call else "lengths"


def offsets(call: Call) -> Array:
    return np.asarray(call["offsets"], np.int64) if "offsets" in call else offsets_of(call["lengths"])


def axis(call: Call) -> int:
    return int(call[index_name(call)].ndim - 1)


def output_shape(call: Call) -> tuple[int, ...]:
    """Returns the shape of a valid call's output."""
    sizes = list(call["data"].shape)
    sizes[axis(call)] = offsets(call).shape[-1] - 1
    return tuple(sizes)


def layout(call: Call, name: str) -> layouts.Layout:
    found: layouts.Layout = call.get("layouts", {}).get(name)
    return found


def reduction(call: Call) -> Reduction:
    return Reduction(call["reduce"], call["data"], offsets(call), FORMATS[call["dtype"]], call.get("initial"))


def is_huge(call: Call) -> bool:
    return bool(call["data"].size * call["tiles"] > 2**31)


def excess_stride(call: Call, name: str) -> int:
    """Returns by how much a contiguous array's stride on the reduced axis exceeds the default stride.

    Only an axis of size 1 can have such a "free" stride. A kernel that trusts it misses every row but the
    first, so the answer is 0 if there is only one row.
    """
    if name not in call:
        return 0
    shape, at = call[name].shape, axis(call)
    if 0 in shape or math.prod(shape[:at]) < 2 or not layouts.is_contiguous(shape, layout(call, name)):
        return 0
    return layouts.strides_of(shape, layout(call, name))[at] - layouts.dense_strides(shape)[at]


def max_safe_excess_stride(call: Call, name: str) -> int:
    """Returns the largest excess that keeps such a kernel within the sentinels."""
    if name == "data" and "upstream" in call:
        return 0  # torch allocates the gradient, so there are no sentinels around it
    return 8


def stays_in_our_buffers(call: Call) -> bool:
    return all(excess_stride(call, name) <= max_safe_excess_stride(call, name) for name in ARRAYS[:3])


def flaw(call: Call) -> str:
    """Returns why the call is invalid, or "none"."""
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
    if array.dtype == np.int32:
        name += " int32"
    if not 0 < array.size <= 24:
        first = ", ".join(f"{value:.4g}" for value in array.ravel()[:6].tolist())
        title = f"{name} of shape {list(array.shape)}"
        return f"{title}: {first}, ..." if first else title
    text = np.array2string(
        array, 10**6, separator=", ", formatter={"all": lambda v: str(v).removesuffix(".0")}
    )
    return f"{name} {' '.join(text.split())}"


def describe(call: Call) -> str:
    direction = "backward" if "upstream" in call else "forward"
    parts = [
        _show(name, call[name]) + layouts.describe(layout(call, name)) for name in ARRAYS if name in call
    ]
    unlisted = (*ARRAYS, "reduce", "dtype", "layouts", "once")
    parts += [f"{key} {call[key]}" for key in call if key not in unlisted]
    separator = "  " if sum(map(len, parts)) < 90 else "\n"
    return f"segment_reduce {call['reduce']}, {direction}, {call['dtype']}\n" + separator.join(parts)
