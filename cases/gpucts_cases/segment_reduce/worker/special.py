"""Runs finite differences, invalid inputs, optional features, and tensors that are too large to send."""

import torch
from torch.autograd import forward_ad

from gpucts.host import Call, Host, Observation, Unsupported
from gpucts_cases.kits.worker import implementations
from gpucts_cases.kits.worker.modes import traced_outcome
from gpucts_cases.segment_reduce.worker.reduction import (
    by_quantity,
    forward,
    forward_and_backward,
    place,
    program_of,
    replaceable,
)
from gpucts_cases.tensors import gradient, outcome, side_effects, side_effects_on


def inputs_of(call: Call, host: Host) -> dict[str, torch.Tensor]:
    return {name: one.tensor for name, one in place(call, host).items()}


@replaceable
def run_differences(call: Call, host: Host) -> Observation:
    inputs, step = inputs_of(call, host), call["step"].to(host.torch_device)
    above, below = (forward(call, host, inputs, inputs["data"] + sign * step) for sign in (1, -1))
    return {"above": above, "below": below, "grad": forward_and_backward(call, host, inputs)[1]}


def run_invalid(call: Call, host: Host) -> Observation:
    if host.backend != "cpu" and call.get("cpu_only"):
        raise Unsupported("this input could make a kernel read out of bounds, so it runs only on the CPU")
    if host.backend == "cpu" and call.get("index_on_cpu"):
        raise Unsupported("this needs the data on a GPU and the index on the CPU")
    placed = place(call, host)
    inputs = {name: one.tensor for name, one in placed.items()}
    seen = outcome(lambda: forward(call, host, inputs, inputs["data"]), host) | _traced(call, inputs, host)
    return seen | side_effects(side_effects_on(placed), host)


def _traced(call: Call, inputs: dict[str, torch.Tensor], host: Host) -> Observation:
    if "mode" not in call:
        return {}
    program = program_of(call, host, inputs)
    return {"traced outcome": traced_outcome(program.apply, program.inputs, call, host)}


def run_feature(call: Call, host: Host) -> Observation:
    if host.implementations:
        optional = f"the feature {call['feature']}"
        return implementations.observe(_feature, call, host, [*host.implementations], optional)
    return _feature(call, host)


def _feature(call: Call, host: Host) -> Observation:
    inputs, step = inputs_of(call, host), call["step"].to(host.torch_device)

    if "feature" not in call:
        return by_quantity(forward_and_backward(call, host, inputs))

    def compute() -> torch.Tensor:
        if call["feature"] == "integer_data":
            return forward(call, host, inputs, inputs["data"])
        if call["feature"] == "forward_mode":
            with forward_ad.dual_level():
                dual = forward(call, host, inputs, forward_ad.make_dual(inputs["data"].clone(), step))
                tangent = forward_ad.unpack_dual(dual).tangent
                if tangent is None and host.implementations:
                    raise RuntimeError("its result has no tangent")
                return torch.zeros_like(dual) if tangent is None else tangent
        data = inputs["data"].detach().requires_grad_()
        grad = gradient(forward(call, host, inputs, data), data, inputs["upstream"], create_graph=True)
        if host.implementations and not grad.requires_grad:
            raise RuntimeError("its gradient does not require grad")
        # With `0 * data`, a gradient that is detached from the graph acts as a constant, as in a user's loss.
        return torch.autograd.grad((grad * step + 0 * data).sum(), data)[0]

    return outcome(compute, host) | _traced(call, inputs, host)


@replaceable
def run_tiled(call: Call, host: Host) -> Observation:
    """Returns the least and the greatest result over all tiles, which all have the same right answer."""
    tiles, inputs = call["tiles"], inputs_of(call, host)
    inputs = {name: one.repeat(tiles, *[1] * (one.ndim - 1)) for name, one in inputs.items()}
    if "offsets" in inputs and inputs["offsets"].ndim == 1:
        starts = torch.arange(tiles)[:, None] * len(call["data"]) + call["offsets"][:-1]
        offsets = torch.cat([starts.ravel(), torch.tensor([len(inputs["data"])])])
        inputs["offsets"] = offsets.to(inputs["offsets"])
    results = forward_and_backward(call, host, inputs)
    tiled = by_quantity([one.detach().unflatten(0, (tiles, -1)) for one in results])
    return {
        "backend": host.backend,
        "least": {name: one.amin(0) for name, one in tiled.items()},
        "greatest": {name: one.amax(0) for name, one in tiled.items()},
    }
