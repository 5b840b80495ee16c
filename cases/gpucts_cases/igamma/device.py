"""Worker side: P and Q in every form that a user can call them. calls.py describes a call."""

from functools import partial

import torch

from gpucts.host import Call, Host, Observation, Unsupported
from gpucts_cases.tensors import Placed, damage, empty_filled_with_nan, gradient, repeated


def type_of(call: Call, name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, call.get("types", {}).get(name, call["dtype"]))
    return dtype


def place(call: Call, name: str, values: torch.Tensor, host: Host, writable: bool = False) -> Placed:
    layout = call.get("layouts", {}).get(name)
    return Placed(values.to(type_of(call, name)), layout, host.torch_device, writable=writable)


def apply(
    function: str, form: str, a: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None
) -> torch.Tensor:
    suffix = "c" if function == "Q" else ""
    if form in ("method", "in_place"):
        result: torch.Tensor = getattr(a, f"igamma{suffix}" + "_" * (form == "in_place"))(x)
    else:
        special = form.startswith("special")
        operator = (
            getattr(torch.special, f"gammainc{suffix}") if special else getattr(torch, f"igamma{suffix}")
        )
        result = operator(a, x) if out is None else operator(a, x, out=out)
    return result


def compute(
    call: Call, host: Host, function: str, inputs: dict[str, Placed], effects: list[str]
) -> list[torch.Tensor]:
    """The result, then the gradient if there is an upstream. Side effects are added to `effects`."""
    form, written = call.get("form", "function"), {}
    if form in ("in_place", "out_is_a", "out_is_x"):
        name = "x" if form == "out_is_x" else "a"
        written[name] = place(call, name, call[name], host, writable=True)
    elif form in ("out", "special_out"):
        shape = torch.broadcast_tensors(call["a"], call["x"])[0].shape
        written["out"] = place(call, "out", torch.full(shape, -7.0), host, writable=True)
    out = next((one.tensor for one in written.values()), None)
    if form == "out_resized":
        out = torch.empty(0, dtype=type_of(call, "out"), device=host.torch_device)
    a, x = ((inputs | written)[name].tensor for name in "ax")
    x = x.detach().requires_grad_() if "upstream" in call else x
    results = [apply(function, form, a, x, out)]
    if "upstream" in call:
        results.append(gradient(results[0], x, inputs["upstream"].tensor))
    effects += damage(written)
    if out is not None and results[0] is not out:
        effects.append("the result is not the tensor that it was to be written to")
    return results


def run_values(call: Call, host: Host) -> Observation:
    if call["dtype"] in host.findings.get("igamma lacks", "").split():
        raise Unsupported(f"torch has no {call['dtype']} igamma on this device")
    inputs = {name: place(call, name, call[name], host) for name in call if name in ("a", "x", "upstream")}
    effects: list[str] = []
    seen: Observation = {}
    for function in call["functions"]:
        once = partial(compute, call, host, function, inputs, effects)
        results, differences = repeated(once, host.torch_device) if call.get("repeat") else (once(), [])
        effects += differences
        for name, result in zip((function, f"d{function}/dx"), results, strict=False):
            seen[name], seen[f"type of {name}"] = result, str(result.dtype).removeprefix("torch.")
            if result.device != torch.device(host.torch_device):
                effects.append(f"{name} is on {result.device}")
    return seen | {"side effects": sorted({*effects, *damage(inputs)})}


def run_tiled(call: Call, host: Host) -> Observation:
    """The points repeat `tiles` times. Only the least and the greatest result for each point come back."""
    a, x = (call[name].to(host.torch_device, type_of(call, name)) for name in "ax")
    seen = {}
    try:
        a, x = a.repeat(call["tiles"], 1), x.repeat(call["tiles"], 1)
        for function in call["functions"]:
            with empty_filled_with_nan():
                seen[function] = torch.stack(apply(function, "function", a, x, None).aminmax(dim=0))
    except torch.cuda.OutOfMemoryError as error:
        raise Unsupported("the card has too little free memory for this tensor") from error
    return seen
