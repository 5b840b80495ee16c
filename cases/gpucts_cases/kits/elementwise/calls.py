"""The keys of an elementwise operator's calls, their validation, and how a call is described.

functions  the names of the functions to call
dtype      the dtype that the arguments promote to
ARGUMENT   an array under each argument's name; the arrays broadcast together
upstream   optional: the gradient of the result, which asks for the backward pass
form       optional: how the function is called, one of `Operator.forms`
types      optional: the dtype of an argument or of "out", where it differs from `dtype`
layouts    optional: the strides and offset of an argument, "out" or "upstream" (see layouts.py)
repeat     optional: run it again, on a GPU also on a side stream, and compare the bits
mode       optional: see modes.py
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import GenericAlias
from typing import Any

import numpy as np

from gpucts.host import Call
from gpucts.regions import Facts
from gpucts.subsystem import Array
from gpucts_cases import layouts
from gpucts_cases.kits import shapes
from gpucts_cases.kits.elementwise import overlap
from gpucts_cases.kits.elementwise.operator import DIFFERENTIABLE_FORMS, Operator, type_name
from gpucts_cases.kits.shapes import FloatName, IntegerName, one_of, require
from gpucts_reference.formats import FORMATS


def shape(operator: Operator, *checks: Callable[[Call], None], **keys: Any) -> Any:
    """Returns the schema of the operator's calls. `keys` are a property's additional keys, with types."""
    tensors = [*operator.domains, "out"]
    keys |= {"functions": shapes.list_of(one_of(operator.functions)), "dtype": FloatName}
    keys |= dict.fromkeys(operator.domains, Array)
    if "upstream" not in keys:
        keys["upstream?"] = Array
    keys |= {
        "form?": one_of(operator.forms),
        "layouts?": shapes.layouts_of([*tensors, "upstream"]),
        "types?": GenericAlias(dict, (one_of(tensors), FloatName | IntegerName)),
        "repeat?": bool,
    }
    return shapes.shape(keys, partial(_check, operator), *checks)


def _check(operator: Operator, call: Call) -> None:
    full, form = operator.shape(call), call.get("form", "function")
    require(math.prod(full) <= 2**27, "the arguments broadcast to more than 2^27 elements")
    written = operator.written(form)
    for name in {written, "upstream"} & call.keys():
        require(call[name].shape == full, f"{name} must have the shape {full}")
    types = {name: type_name(call, name) for name in operator.domains}
    scalars = [name for name in types if not call[name].ndim]
    require(promoted(types, scalars) == call["dtype"], "dtype is not the type that the arguments promote to")
    require(type_name(call, written) in FORMATS, f"{written} receives the result, so it must be floating")
    if "upstream" in call:
        floating = all(types[name] in FORMATS for name in operator.differentiable)
        require(
            operator.differentiable and floating and form in DIFFERENTIABLE_FORMS,
            "upstream is given, but this call has no gradient",
        )
    for name, layout in call.get("layouts", {}).items():
        misfit = layouts.misfit(call.get(name, np.broadcast_to(0, full)), layout, writable=name == written)
        require(not misfit, f"the layout of {name} {misfit}")


def promoted(types: Mapping[str, str], scalars: Iterable[str]) -> str | None:
    """Returns the floating dtype that torch computes in, or None if no argument is floating.

    `scalars` names the 0-d arguments, whose dtypes count only if no other argument is floating.
    """
    floats = {name: FORMATS[dtype] for name, dtype in types.items() if dtype in FORMATS}
    deciding = {floats[name] for name in floats.keys() - set(scalars)} or set(floats.values())
    if not deciding:
        return None
    widest = max(deciding, key=lambda fmt: fmt.precision)
    # float16 with bfloat16 gives float32.
    return widest.accumulator.name if len(deciding) > 1 else widest.name


def facts(operator: Operator, call: Call) -> Facts:
    upstream_layout = call.get("layouts", {}).get("upstream")
    upstream_offset = upstream_layout["offset"] if upstream_layout and "upstream" in call else 0
    return {
        "dtype": call["dtype"],
        "form": call.get("form", "function"),
        "size": math.prod(operator.shape(call)),
        "attempt": call.get("attempt"),
        "expanded": lambda: any(
            "expanded" in layouts.kinds(call[name].shape, call.get("layouts", {}).get(name))
            for name in operator.arrays(call)
        ),
        "upstream_misaligned": upstream_offset * FORMATS[call["dtype"]].itemsize % 16 != 0,
        "overlap": lambda: overlap.kind(call),
    }


def describe(operator: Operator, call: Call) -> str:
    names = " and ".join(operator.functions[name].title or operator.name for name in call["functions"])
    arrays, given_layouts = operator.arrays(call), call.get("layouts", {})
    parts = [_show(name, call[name]) + layouts.describe(given_layouts.get(name)) for name in arrays]
    if given_layouts.get("out"):
        parts.append("out" + layouts.describe(given_layouts["out"]))
    parts += [f"{key} {call[key]}" for key in call if key not in (*arrays, "functions", "dtype", "layouts")]
    separator = "  " if sum(map(len, parts)) < 90 else "\n"
    return f"{names}, {call['dtype']}\n" + separator.join(parts)


def _show(name: str, values: Array) -> str:
    shown = ", ".join(map(str, values.flat[:4]))
    if values.size > 4:
        return f"{name} [{shown}, …] of shape {values.shape}"
    if values.ndim != 1:
        return f"{name} [{shown}] of shape {values.shape}"
    return f"{name} [{shown}]"
