"""Worker side: torch.segment_reduce and its gradient, among sentinels and more than once."""

import math
from functools import partial
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.tensors import Placed, damage, gradient, repeated


def place(call: Call, host: Host) -> dict[str, Placed]:
    placed: dict[str, Placed] = {}
    rows = math.prod(call["data"].shape[: call.get("axis", 0)])
    for name in ("data", "lengths", "offsets", "upstream"):
        if name in call:
            layout, values = call.get("layouts", {}).get(name), call[name]
            if name in ("data", "upstream"):
                values = values.to(getattr(torch, call["dtype"]))
            device = "cpu" if name != "data" and call.get("index_on_cpu") else host.torch_device
            # A kernel that trusts the free stride of an axis of size 1 must still read only our own buffer.
            placed[name] = Placed(values, layout, device, reach=8 * rows if layout else 0)
    return placed


def forward(call: Call, inputs: dict[str, torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    options: dict[str, Any] = {name: call[name] for name in ("axis", "unsafe", "initial") if name in call}
    options |= {name: inputs[name] for name in ("lengths", "offsets") if name in inputs}
    return torch.segment_reduce(data, call["reduce"], **options)


def forward_and_backward(call: Call, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    if "upstream" not in inputs:
        return [forward(call, inputs, inputs["data"])]
    data = inputs["data"].detach().requires_grad_()
    output = forward(call, inputs, data)
    return [output, gradient(output, data, inputs["upstream"])]


def run_reduction(call: Call, host: Host) -> Observation:
    placed = place(call, host)
    inputs = {name: one.tensor for name, one in placed.items()}
    compute = partial(forward_and_backward, call, inputs)
    results, unrepeatable = repeated(compute, host.torch_device, again=not call.get("once"))
    data, output = inputs["data"], results[0]
    effects = damage(placed) + unrepeatable
    if (output.dtype, output.device) != (data.dtype, data.device):
        effects.append(f"output is {output.dtype} on {output.device}")
    if torch._C._is_alias_of(output, data):  # type: ignore[attr-defined]
        effects.append("output shares its memory with data")
    return dict(zip(("output", "grad"), results, strict=False)) | {"side effects": effects}
