"""Fits an elementwise operator's calls to a user's functions, which need not keep torch's conventions."""

from collections.abc import Collection, Iterator

from gpucts.host import Call
from gpucts_cases.kits import modes
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_cases.kits.implementations import forward_alone
from gpucts_cases.kits.shapes import without
from gpucts_reference.formats import FORMATS

FORMS = ("function", "out")
"""The forms that a function with torch's signature has."""


def replaced(operator: Operator, names: Collection[str]) -> list[str]:
    """Returns the operator's functions that the user's, with these names, replace."""
    return [key for key, function in operator.functions.items() if (function.title or operator.name) in names]


def fitted(operator: Operator, call: Call, names: Collection[str]) -> Call:
    """Returns the call with only the user's functions, and without type promotion or a form of torch's."""
    own = replaced(operator, names)
    call = call | {"functions": [name for name in call["functions"] if name in own] or own[:1]}
    if call.get("form") != "out" or "mode" in call:
        call = without(call, "form")
        if "layouts" in call:
            call["layouts"] = without(call["layouts"], "out")
    if call.get("types"):
        call |= {name: FORMATS[call["dtype"]].round(call[name]) for name in operator.domains}
    return without(call, "types")


def each_function(call: Call) -> Iterator[Call]:
    if len(call["functions"]) > 1:
        yield from (call | {"functions": [function]} for function in call["functions"])


def parts(call: Call) -> Iterator[Call]:
    """Yields each function's own call or, if there is only one function, its forward pass."""
    if len(call["functions"]) > 1:
        yield from each_function(call)
    elif not modes.needs_backward(call):
        yield from forward_alone(call)
