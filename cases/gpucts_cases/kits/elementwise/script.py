"""Writes a failing call of an elementwise operator as a short script."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpucts.listing import Listing, NoListing
from gpucts_cases.kits import implementations, scripts
from gpucts_cases.kits.elementwise.operator import Operator, type_name


class _Attempt(NamedTuple):
    """How a script makes an attempt. In each template, {0} stands for the name of an argument."""

    form: str
    first: str = "{0}"
    others: str = "{0}"
    out: str = ""
    """Made from the first argument."""


_ATTEMPTS = {
    "unequal_shapes": _Attempt("function", others="{0}[1:]"),
    "integer_out": _Attempt("out", out="{0}.long()"),
    "expanded_out": _Attempt("out", out="{0}[:1].clone().expand(len({0}))"),
    "overlapping_out": _Attempt("out", first="{0}[:-1]", others="{0}[:-1]", out="{0}[1:]"),
    "in_place_grows": _Attempt("in_place", first="{0}[:1].clone()"),
    "in_place_integer": _Attempt("in_place", first="{0}.long()"),
    "integers": _Attempt("function", first="{0}.long()", others="{0}.long()"),
    "complex": _Attempt("function", first="{0} + 0j", others="{0} + 0j"),
    "float16": _Attempt("function", first="{0}.half()", others="{0}.half()"),
    "bfloat16": _Attempt("function", first="{0}.bfloat16()", others="{0}.bfloat16()"),
}


def _tensor_expressions(operator: Operator, listing: Listing) -> dict[str, str]:
    call, given_layouts = listing.call, listing.call.get("layouts", {})
    return {
        name: scripts.tensor_in_layout(listing, call[name], type_name(call, name), given_layouts.get(name))
        for name in operator.arrays(call)
    }


def _call_expression(
    operator: Operator, listing: Listing, function: str, form: str, arguments: list[str], out: str = ""
) -> str:
    """Returns the source of the call. It asks the worker for the function's name, which only torch knows."""
    if listing.host.implementations:
        name = implementations.in_script(listing, operator.functions[function].title or operator.name)
    else:
        name = listing.ask({"spell": function, "form": form})["name"]
    if not name:
        raise NoListing
    if name.startswith("."):
        return f"{arguments[0]}{name}({', '.join(arguments[1:])})"
    if (module := name.rpartition(".")[0]).split(".")[0] not in ("torch", ""):
        listing.add(f"import {module}")
    if out:
        arguments = [*arguments, f"out={out}"]
    return f"{name}({', '.join(arguments)})"


def write(operator: Operator, listing: Listing) -> None:
    call, function = listing.call, _failing_function(listing)
    tensors = _tensor_expressions(operator, listing)
    if "tiles" in call or "again_in" in call:
        listing.add(*(f"{name} = {tensor}" for name, tensor in tensors.items()))
        if "tiles" in call:
            _write_tiled(operator, listing, function)
        else:
            _write_second_derivative(operator, listing, function)
        return
    if "attempt" in call:
        expression = _attempt_expression(operator, listing, function)
    else:
        expression = _form_expression(operator, listing, function)
    written = operator.written(call.get("form", "function"))
    output = scripts.Result(operator.shape(call), type_name(call, written))
    results = {function: output, "result": output}
    for name in operator.differentiable:
        results[f"d{function}/d{name}"] = scripts.Result(call[name].shape, type_name(call, name), name)
    resized = f"[t.repeat([1 + (size > 1) for size in t.shape]) for t in [{', '.join(operator.domains)}]]"
    scripts.write(listing, scripts.Source(tensors, expression, results, resized))


def _failing_function(listing: Listing) -> str:
    """Returns the function that the failing quantity belongs to, or else the call's first."""
    quantity = listing.mismatch.quantity
    functions: list[str] = listing.call["functions"]
    for name in functions:
        if name in quantity.split() or f"d{name}/" in quantity:
            return name
    return functions[0]


def _attempt_expression(operator: Operator, listing: Listing, function: str) -> str:
    attempt = _ATTEMPTS.get(listing.call["attempt"])
    if attempt is None:
        raise NoListing
    first, *others = operator.domains
    arguments = [attempt.first.format(first), *map(attempt.others.format, others)]
    return _call_expression(operator, listing, function, attempt.form, arguments, attempt.out.format(first))


def _form_expression(operator: Operator, listing: Listing, function: str) -> str:
    call, arguments = listing.call, [*operator.domains]
    form = call.get("form", "function")
    written, out = operator.written(form), ""
    if written != "out":  # the call overwrites an argument
        # Most modes need a pure function, and autograd lets no leaf be overwritten.
        needs_copy = "mode" in call or ("upstream" in call and written in operator.differentiable)
        if needs_copy:
            arguments[arguments.index(written)] = f"(copy := {written}.clone())"
        if form != "in_place":
            out = "copy" if needs_copy else written
    elif "out" in form:
        before = np.full((0,) if form == "out_resized" else operator.shape(call), -7.0)
        layout = call.get("layouts", {}).get("out")
        out = scripts.tensor_in_layout(listing, before, type_name(call, "out"), layout)
    return _call_expression(operator, listing, function, form, arguments, out)


def _write_tiled(operator: Operator, listing: Listing, function: str) -> None:
    call, form, out = listing.call, "function", ""
    listing.add(*(f"{name} = {name}.repeat({call['tiles']}, 1)" for name in operator.domains))
    if shared := call.get("shares"):
        shape = call["tiles"], call[shared].size
        size = max(one["offset"] + int(np.dot(one["strides"], shape)) for one in call["in_buffer"])
        source, out = (
            f"buffer.as_strided({shape}, {one['strides']}, {one['offset']})" for one in call["in_buffer"]
        )
        listing.add(f"buffer = {shared}.new_zeros({size})", f"{shared} = {source}.copy_({shared})")
        form = "out"
    line = f"out = {_call_expression(operator, listing, function, form, [*operator.domains], out)}"
    if shared and listing.kind == "wrong":
        listing.add(f"try: {line}", "except RuntimeError: sys.exit()  # rejecting the overlap is right too")
    else:
        listing.add(line)
    if listing.kind == "wrong":
        listing.assert_allowed("torch.stack([out.amin(0), out.amax(0)])")


def _write_second_derivative(operator: Operator, listing: Listing, function: str) -> None:
    first, second = operator.differentiable[-1], listing.call["again_in"]
    listing.add(*(f"{name}.requires_grad_()" for name in dict.fromkeys([first, second])))
    listing.add(f"out = {_call_expression(operator, listing, function, 'function', [*operator.domains])}")
    listing.add(f"(slope,) = torch.autograd.grad(out, {first}, upstream, create_graph=True)")
    listing.add(f"(second,) = torch.autograd.grad(slope.sum(), {second})")
    if listing.kind == "wrong":
        listing.assert_allowed("second")


def write_derived(operator: Operator, expressions: Mapping[str, str], listing: Listing) -> None:
    """Writes the script for a quantity that is computed from the results, such as P + Q.

    `expressions` has the source of each such quantity, in which each result has its function's name.
    """
    if listing.mismatch.quantity not in expressions:
        raise NoListing
    listing.add(*(f"{name} = {tensor}" for name, tensor in _tensor_expressions(operator, listing).items()))
    for function in listing.call["functions"]:
        call = _call_expression(operator, listing, function, "function", [*operator.domains])
        listing.add(f"{function} = {call}.double()")
    listing.assert_allowed(expressions[listing.mismatch.quantity])
