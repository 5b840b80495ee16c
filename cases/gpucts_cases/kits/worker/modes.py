"""Runs a program in a mode, such as under vmap or in a CUDA graph. kits/modes.py checks what comes back."""

from collections.abc import Callable

import torch

from gpucts.host import Call, Host, Observation, Unsupported
from gpucts_cases.kits.worker.compilers import available_tools, cause_in_host
from gpucts_cases.kits.worker.programs import Program, Tensors, contiguous_copy, with_other_values
from gpucts_cases.kits.worker.tracing import (
    COMPILE_OPTIONS,
    as_compiled,
    as_exported,
    as_meta_or_fake,
    without_data,
)
from gpucts_cases.tensors import Placed, add_side_effects, has_copy_on_write, outcome, side_effects_on

BATCH = 3


def _vmapped(program: Program, call: Call, seen: Observation) -> Tensors:
    """Runs the input as one member of a batch.

    The variant picks the member, the batch's axis, and possibly one input that is not batched.
    """
    variant, leaves = call.get("variant", 0), program.leaves()
    member = variant % BATCH
    axis = -(variant // BATCH % 2)
    unbatched = variant // (2 * BATCH) % len(leaves)
    in_dims: list[int | None] = []
    arguments = []
    for position, leaf in enumerate(leaves):
        if position > 0 and position == unbatched and not leaf.requires_grad:
            in_dims.append(None)
            arguments.append(leaf)
        else:
            in_dims.append(axis)
            members = [leaf if n == member else with_other_values(leaf) for n in range(BATCH)]
            arguments.append(torch.stack(members, axis))
    outputs = torch.vmap(program.apply, tuple(in_dims))(*arguments)
    return program.backward(outputs[member], leaves)


def _functional_gradient(program: Program, call: Call, seen: Observation) -> Tensors:
    """Uses torch.func.grad or jacrev. jacrev gets three multiples of the loss, so row 1 is the gradient."""
    is_jacobian = call["mode"] == "jacrev"

    def loss(*inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert program.upstream is not None
        output = program.apply(*inputs)
        total = (output * program.upstream).sum()
        if is_jacobian:
            total = torch.stack([2 * total, total, -total])
        return total, output

    transform = getattr(torch.func, call["mode"])
    gradients, output = transform(loss, tuple(program.needing_grad), has_aux=True)(*program.inputs)
    if is_jacobian:
        gradients = [jacobian[1] for jacobian in gradients]
    return [output, *gradients]


def _autocast(program: Program, call: Call, seen: Observation) -> Tensors:
    """Autocast may run the operator in float32, in which case the output is cast back."""
    device_type, dtype = program.inputs[0].device.type, getattr(torch, call["dtype"])
    autocast_dtype = torch.float16 if dtype == torch.float16 and device_type != "cpu" else torch.bfloat16
    with torch.autocast(device_type, autocast_dtype):
        leaves = program.leaves()
        output = program.apply(*leaves)
    if output.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16):
        output = output.to(dtype)
    return program.backward(output, leaves)


def _inference(program: Program, call: Call, seen: Observation) -> Tensors:
    with torch.inference_mode():
        if call.get("variant", 0) % 2:
            program = program.converted(contiguous_copy)  # the copies are inference tensors
        return program.run()


def _deterministic(program: Program, call: Call, seen: Observation) -> Tensors:
    torch._C._set_deterministic_algorithms(True)  # the public switch imports modules for a second
    try:
        return program.run()
    finally:
        torch._C._set_deterministic_algorithms(False)


def _changed_input(program: Program, call: Call, seen: Observation) -> Tensors:
    """Zeroes one input between the forward and the backward pass. Autograd must raise, or still be right.

    Zeros are safe even if the input is an index.
    """
    way, changed = divmod(call.get("variant", 0), len(program.inputs))
    leaves = program.leaves()
    inputs = [contiguous_copy(one) if at == changed else one for at, one in enumerate(leaves)]
    output, target = program.apply(*inputs), inputs[changed]
    with torch.no_grad():
        aliases = [target, target.view(-1), target.detach()]
        aliases[way % 3].zero_()
    try:
        return program.backward(output, leaves)
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
        return [output]


def _captured(program: Program, call: Call, seen: Observation) -> Tensors:
    """Captures a graph on other values, and replays it on the real ones.

    If the capture raises, the results are those of an eager call afterwards.
    """
    static, side, graph = program.converted(with_other_values), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    try:
        # torch.cuda.graph does not restore the stream after an invalid capture, so the outer context does.
        with torch.cuda.stream(side):
            static.run()
            with torch.cuda.graph(graph, stream=side):
                results = static.run()
    except RuntimeError as error:
        seen["refusal"] = str(error.__context__ or error)
        return program.run()
    for target, source in zip(
        [*static.inputs, static.upstream], [*program.inputs, program.upstream], strict=True
    ):
        if target is not None and source is not None:
            target.copy_(source)
    graph.replay()
    return [one.detach().clone() for one in results]


_RUNNERS: dict[str, Callable[[Program, Call, Observation], Tensors]] = {
    **dict.fromkeys(["meta", "fake"], as_meta_or_fake),
    **dict.fromkeys(COMPILE_OPTIONS, as_compiled),
    **dict.fromkeys(["export", "export_dynamic"], as_exported),
    **dict.fromkeys(["grad", "jacrev"], _functional_gradient),
    "vmap": _vmapped,
    "autocast": _autocast,
    "inference": _inference,
    "deterministic": _deterministic,
    "changed_input": _changed_input,
    "graph": _captured,
}


def run_in_mode(
    program: Program, call: Call, host: Host, placed: dict[str, Placed]
) -> tuple[Tensors, Observation]:
    """Returns the output and the gradients, as far as the mode gives them, and what else was observed."""
    host.need(call["mode"])
    if host.backend != "cpu":
        torch.cuda.set_device(host.index)
    seen: Observation = {}
    try:
        results = _RUNNERS[call["mode"]](program, call, seen)
    except Unsupported:
        raise
    except Exception as error:
        if call["mode"] == "reduce_overhead":  # torch does not clean up after an invalidated capture
            host.retire()
        generates_code = call["mode"] in ("inductor", "inductor_dynamic", "reduce_overhead")
        has_bfloat16 = any(one.tensor.dtype == torch.bfloat16 for one in placed.values())
        if cause := cause_in_host(error, host, generates_code, has_bfloat16):
            raise Unsupported(f"{call['mode']}: {cause}") from error
        raise
    if "refusal" in seen:
        host.retire()
    # A compiler may take a mutable pointer to any input, so no mode promises to keep copy-on-write.
    add_side_effects(seen, [each for each in side_effects_on(placed) if each.kind != "lost_copy_on_write"])
    return results, seen | {"results": len(results)}


def traced_outcome(compute: Callable[..., torch.Tensor], tensors: Tensors, call: Call, host: Host) -> str:
    """Returns whether `compute` gives "a result" or "an exception" on meta or fake tensors."""
    host.need(call["mode"])

    def compute_without_data() -> torch.Tensor:
        with without_data(call["mode"]) as convert:
            return compute(*map(convert, tensors))

    try:
        return str(outcome(compute_without_data, host)["outcome"])
    except AssertionError:
        return "an exception"


def ask_abilities(call: Call, host: Host) -> Observation:
    return {"copy-on-write": has_copy_on_write(), "tools": available_tools()}
