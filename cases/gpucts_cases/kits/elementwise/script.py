"""A call as a short script."""

from collections.abc import Mapping

import numpy as np

from gpucts.listing import Listing, NoListing
from gpucts_cases.kits import scripts
from gpucts_cases.kits.elementwise.operator import Operator, type_name

_ATTEMPTS = {
    "unequal_shapes": ("function", "{}", "{}[1:]", ""),
    "integer_out": ("out", "{}", "{}", "{}.long()"),
    "expanded_out": ("out", "{}", "{}", "{0}[:1].clone().expand(len({0}))"),
    "overlapping_out": ("out", "{}[:-1]", "{}[:-1]", "{}[1:]"),
    "in_place_grows": ("in_place", "{}[:1].clone()", "{}", ""),
    "in_place_integer": ("in_place", "{}.long()", "{}", ""),
    "integers": ("function", "{}.long()", "{}.long()", ""),
    "complex": ("function", "{} + 0j", "{} + 0j", ""),
    "float16": ("function", "{}.half()", "{}.half()", ""),
    "bfloat16": ("function", "{}.bfloat16()", "{}.bfloat16()", ""),
}
"""The form, then what becomes of the first argument, of each other, and of the first to make `out`."""


def tensors(operator: Operator, listing: Listing) -> dict[str, str]:
    call, laid = listing.call, listing.call.get("layouts", {})
    return {
        name: scripts.laid_out(listing, call[name], type_name(call, name), laid.get(name))
        for name in operator.arrays(call)
    }


def spelt(listing: Listing, function: str, form: str, arguments: list[str], out: str = "") -> str:
    """Only the worker knows what an operator is called."""
    name = listing.ask({"spell": function, "form": form})["name"]
    if not name:
        raise NoListing
    if name.startswith("."):
        return f"{arguments[0]}{name}({', '.join(arguments[1:])})"
    if (module := name.rpartition(".")[0]).split(".")[0] != "torch":
        listing.add(f"import {module}")
    return f"{name}({', '.join(arguments + [f'out={out}'] * bool(out))})"


def write(operator: Operator, listing: Listing) -> None:
    call, quantity = listing.call, listing.mismatch.quantity
    named = [name for name in call["functions"] if name in quantity.split() or f"d{name}/" in quantity]
    function, given = (named or call["functions"])[0], tensors(operator, listing)
    if "tiles" in call or "again_in" in call:
        listing.add(*(f"{name} = {tensor}" for name, tensor in given.items()))
        return (_write_tiled if "tiles" in call else _write_second)(operator, listing, function)
    results = {function: "out", "result": "out"} | {
        f"d{function}/d{name}": name for name in operator.differentiable
    }
    grown = f"[t.repeat([1 + (size > 1) for size in t.shape]) for t in [{', '.join(operator.domains)}]]"
    expression = (
        _attempted(operator, listing, function)
        if "attempt" in call
        else _formed(operator, listing, function, given)
    )
    return scripts.write(listing, scripts.Source(given, expression, results, grown))


def _attempted(operator: Operator, listing: Listing, function: str) -> str:
    if listing.call["attempt"] not in _ATTEMPTS:
        raise NoListing
    (form, first, other, out), (name, *others) = _ATTEMPTS[listing.call["attempt"]], operator.domains
    return spelt(listing, function, form, [first.format(name), *map(other.format, others)], out.format(name))


def _formed(operator: Operator, listing: Listing, function: str, given: dict[str, str]) -> str:
    call, arguments = listing.call, [*operator.domains]
    form = call.get("form", "function")
    written, out = operator.written(form), ""
    if written != "out":
        if "mode" in call or ("upstream" in call and written in operator.differentiable):
            arguments[arguments.index(written)] = f"(copy := {written}.clone())"
        out = "" if form == "in_place" else written if written in arguments else "copy"
    elif "out" in form:
        before = np.full((0,) if form == "out_resized" else operator.shape(call), -7.0)
        out = scripts.laid_out(listing, before, type_name(call, "out"), call.get("layouts", {}).get("out"))
    return spelt(listing, function, form, arguments, out)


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
    line = f"out = {spelt(listing, function, form, [*operator.domains], out)}"
    refusable = shared and listing.kind == "wrong"
    listing.add(
        *([f"try: {line}", "except RuntimeError: sys.exit()  # a refusal would do"] if refusable else [line])
    )
    if listing.kind == "wrong":
        listing.assert_allowed("torch.stack([out.amin(0), out.amax(0)])")


def _write_second(operator: Operator, listing: Listing, function: str) -> None:
    first, second = operator.differentiable[-1], listing.call["again_in"]
    listing.add(*(f"{name}.requires_grad_()" for name in dict.fromkeys([first, second])))
    listing.add(f"out = {spelt(listing, function, 'function', [*operator.domains])}")
    listing.add(f"(slope,) = torch.autograd.grad(out, {first}, upstream, create_graph=True)")
    listing.add(f"(second,) = torch.autograd.grad(slope.sum(), {second})")
    if listing.kind == "wrong":
        listing.assert_allowed("second")


def write_derived(operator: Operator, expressions: Mapping[str, str], listing: Listing) -> None:
    """For what a judge works out from the results. In `expressions`, they bear their functions' names."""
    if listing.mismatch.quantity not in expressions:
        raise NoListing
    listing.add(*(f"{name} = {tensor}" for name, tensor in tensors(operator, listing).items()))
    for function in listing.call["functions"]:
        listing.add(f"{function} = {spelt(listing, function, 'function', [*operator.domains])}.double()")
    listing.assert_allowed(expressions[listing.mismatch.quantity])
