"""Runs torch.segment_reduce and its backward pass, and looks for side effects."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.kits.worker import implementations
from gpucts_cases.kits.worker.compilers import torch_release
from gpucts_cases.kits.worker.modes import run_in_mode
from gpucts_cases.kits.worker.programs import Program, Tensors
from gpucts_cases.tensors import (
    Placed,
    SideEffect,
    add_side_effects,
    gradient,
    repeated_on,
    side_effects,
    side_effects_on,
)

_NAME = "segment_reduce"
_Run = Callable[[Call, Host], Observation]


def _function(call: Call, host: Host) -> Callable[..., torch.Tensor]:
    if _NAME in host.implementations:
        return implementations.callee(host.implementations[_NAME], call)
    return torch.segment_reduce


def replaceable(run: _Run) -> _Run:
    """Lets the user's own function, if there is one, decline a call of `run`."""

    @wraps(run)
    def run_either(call: Call, host: Host) -> Observation:
        if _NAME not in host.implementations:
            return run(call, host)
        optional = f"in the mode {call['mode']}" if "mode" in call else ""
        return implementations.observe(run, call, host, [_NAME], optional, uncovered_data(call))

    return run_either


def uncovered_data(call: Call) -> str:
    """Describes the call's offsets if they leave data outside every segment. A user's function may refuse."""
    if "offsets" in call:
        offsets = call["offsets"]
        if (offsets[..., -1] - offsets[..., 0] < call["data"].shape[offsets.ndim - 1]).any():
            return "offsets that leave out some of the data"
    return ""


def place(call: Call, host: Host) -> dict[str, Placed]:
    """Puts each of the call's tensors on the device, in its layout and among sentinels."""
    placed: dict[str, Placed] = {}
    rows = math.prod(call["data"].shape[: call.get("axis", 0)])
    for name in ("data", "lengths", "offsets", "upstream"):
        if name in call:
            layout, values = call.get("layouts", {}).get(name), call[name]
            if name in ("data", "upstream"):
                values = values.to(getattr(torch, call["dtype"]))
            device = "cpu" if name != "data" and call.get("index_on_cpu") else host.torch_device
            # A kernel that trusts the stride of a size-1 axis overshoots, and must still stay in our buffer.
            reach = 8 * rows if layout else 0
            placed[name] = Placed(values, layout, device, reach=reach, copy_on_write=not host.implementations)
    return placed


def forward(call: Call, host: Host, inputs: dict[str, torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    options: dict[str, Any] = {name: call[name] for name in ("axis", "unsafe", "initial") if name in call}
    options |= {name: inputs[name] for name in ("lengths", "offsets") if name in inputs}
    return _function(call, host)(data, call["reduce"], **options)


def forward_and_backward(call: Call, host: Host, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    if "upstream" not in inputs:
        return [forward(call, host, inputs, inputs["data"])]
    data = inputs["data"].detach().requires_grad_()
    output = forward(call, host, inputs, data)
    return [output, gradient(output, data, inputs["upstream"])]


def program_of(call: Call, host: Host, inputs: dict[str, torch.Tensor]) -> Program:
    names, reduce = [name for name in inputs if name != "upstream"], call["reduce"]
    options = {name: call[name] for name in ("axis", "unsafe", "initial") if name in call}
    function = _function(call, host)

    def apply(data: torch.Tensor, *index: torch.Tensor) -> torch.Tensor:
        given: dict[str, Any] = {names[at + 1]: one for at, one in enumerate(index)}
        return function(data, reduce, **given, **options)

    def resize(tensors: Tensors) -> Tensors:
        """Repeats all segments along the reduced axis."""
        given, axis = dict(zip(names, tensors, strict=True)), tensors[-1].ndim - 1
        size, count = tensors[0].shape[axis], tensors[-1].shape[-1]
        if "offsets" in given:
            count -= 1
        if min(size, count) < 2:
            return tensors
        second_half = dict(given)
        if "offsets" in given:
            second_half["offsets"] = given["offsets"][..., 1:] + size
        return [torch.cat([given[name], second_half[name]], axis) for name in names]

    title = repr((reduce, names, options))
    tensors, upstream = [inputs[name] for name in names], inputs.get("upstream")
    meta_since = (2, 2) if upstream is None else (2, 6)
    has_meta_kernels = torch_release() >= meta_since
    return Program(title, apply, tensors, upstream, [0], resize, has_meta_kernels, bool(host.implementations))


@replaceable
def run_reduction(call: Call, host: Host) -> Observation:
    placed = place(call, host)
    inputs = {name: one.tensor for name, one in placed.items()}
    if "mode" in call:
        results, seen = run_in_mode(program_of(call, host, inputs), call, host, placed)
        if results:
            add_side_effects(seen, _faults_of_output(results[0], inputs["data"], host))
    else:
        again = not call.get("once")
        results, others, effects = repeated_on(host, partial(forward_and_backward, call, host, inputs), again)
        effects += side_effects_on(placed) + _faults_of_output(results[0], inputs["data"], host)
        seen = side_effects(effects, host, again)
        if others:
            seen["other runs"] = {circumstance: by_quantity(run) for circumstance, run in others.items()}
    return by_quantity(results) | seen | {"backend": host.backend}


def by_quantity(results: Tensors) -> Observation:
    return dict(zip(("output", "grad"), results, strict=False))


def _faults_of_output(output: torch.Tensor, data: torch.Tensor, host: Host) -> list[SideEffect]:
    """The output must have the data's dtype and device. torch's must also be a new tensor."""
    found = []
    if (output.dtype, output.device) != (data.dtype, data.device):
        found.append(SideEffect(f"output is {output.dtype} on {output.device}", "output", "wrong_type"))
    if not host.implementations and torch._C._is_alias_of(output, data):  # type: ignore[attr-defined]
        found.append(SideEffect("output shares its memory with data", "output", "aliases_input"))
    return found
