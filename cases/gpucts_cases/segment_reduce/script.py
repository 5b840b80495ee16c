"""A call as a short script."""

import math
from collections.abc import Sequence

from gpucts.listing import Listing, NoListing
from gpucts_cases.kits import scripts
from gpucts_cases.segment_reduce import calls

_STRAY_REACH = 8


def write(listing: Listing) -> None:
    call = listing.call
    if "tiles" in call or call.get("feature", "integer_data") != "integer_data":
        raise NoListing
    strays = calls.flaw(call) != "none" or any(calls.stride_excess(call, name) for name in calls.ARRAYS[:3])
    margin = _STRAY_REACH * max(math.prod(call["data"].shape[: call.get("axis", 0)]), 1) * strays
    index, tensors = [name for name in ("lengths", "offsets") if name in call], {}
    for name in ("data", *index, *{"upstream"} & call.keys()):
        dtype = call[name].dtype.name if name in index else call["dtype"]
        device = "cpu" if name in index and call.get("index_on_cpu") else None
        tensors[name] = scripts.laid_out(listing, call[name], dtype, calls.layout(call, name), margin, device)
    options = [f"{name}={name}" for name in index]
    options += [f"{name}={call[name]!r}" for name in ("axis", "unsafe", "initial") if name in call]
    expression = f"torch.segment_reduce({', '.join(['data', repr(call['reduce']), *options])})"
    results = {"output": "out", "grad": "data"}
    scripts.write(listing, scripts.Source(tensors, expression, results, _grown(listing, index)))


def _grown(listing: Listing, index: Sequence[str]) -> str:
    call, names = listing.call, ["data", *index]
    if calls.flaw(call) == "none":
        axis = calls.axis(call)
        size, count = call["data"].shape[axis], calls.offsets(call).shape[-1] - 1
        if min(size, count) > 1:
            more = {"offsets": f"offsets[..., 1:] + {size}"}
            names = [f"torch.cat([{name}, {more.get(name, name)}], {axis})" for name in names]
    return f"[{', '.join(names)}]"
