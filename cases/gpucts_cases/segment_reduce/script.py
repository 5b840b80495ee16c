"""Writes a failing call of segment_reduce as a short script."""

import math
from collections.abc import Sequence

from gpucts.host import Call
from gpucts.listing import Listing, NoListing
from gpucts_cases.kits import implementations, scripts
from gpucts_cases.segment_reduce import calls

_SENTINELS_PER_ROW = 8


def write(listing: Listing) -> None:
    call = listing.call
    if "tiles" in call or call.get("feature", "integer_data") != "integer_data":
        raise NoListing
    index_names = [name for name in ("lengths", "offsets") if name in call]
    arguments = ["data", repr(call["reduce"])]
    arguments += [f"{name}={name}" for name in index_names]
    arguments += [f"{name}={call[name]!r}" for name in ("axis", "unsafe", "initial") if name in call]
    function = "torch.segment_reduce"
    if listing.host.implementations:
        function = implementations.in_script(listing, "segment_reduce")
    expression = f"{function}({', '.join(arguments)})"
    results = {}
    if calls.flaw(call) == "none":
        results["output"] = scripts.Result(calls.output_shape(call), call["dtype"])
        results["grad"] = scripts.Result(call["data"].shape, call["dtype"], gradient_of="data")
    tensors = _tensor_expressions(listing, index_names)
    scripts.write(listing, scripts.Source(tensors, expression, results, _resized_inputs(call, index_names)))


def _tensor_expressions(listing: Listing, index_names: Sequence[str]) -> dict[str, str]:
    call, tensors = listing.call, {}
    margin = _margin(call)
    for name in ("data", *index_names, "upstream"):
        if name not in call:
            continue
        is_index = name in index_names
        dtype = call[name].dtype.name if is_index else call["dtype"]
        device = "cpu" if is_index and call.get("index_on_cpu") else None
        layout = calls.layout(call, name)
        tensors[name] = scripts.tensor_in_layout(listing, call[name], dtype, layout, margin, device)
    return tensors


def _margin(call: Call) -> int:
    """Returns how many sentinels each tensor needs, which is none unless a kernel may read out of bounds."""
    if calls.flaw(call) == "none" and not any(calls.excess_stride(call, name) for name in calls.ARRAYS[:3]):
        return 0
    rows = math.prod(call["data"].shape[: call.get("axis", 0)])
    return _SENTINELS_PER_ROW * max(rows, 1)


def _resized_inputs(call: Call, index_names: Sequence[str]) -> str:
    """Returns an expression for the inputs with every segment repeated, as the worker's `resize` does."""
    expressions = ["data", *index_names]
    if calls.flaw(call) == "none":
        axis = calls.axis(call)
        size, count = call["data"].shape[axis], calls.offsets(call).shape[-1] - 1
        if min(size, count) > 1:
            second_half = {"offsets": f"offsets[..., 1:] + {size}"}
            expressions = [
                f"torch.cat([{name}, {second_half.get(name, name)}], {axis})" for name in expressions
            ]
    return f"[{', '.join(expressions)}]"
