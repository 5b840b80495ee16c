"""The ways to run a program other than by a plain eager call. docs/modes.md says what each must give."""

from collections.abc import Callable

import torch

from gpucts.host import Call, Host, Observation, Unsupported
from gpucts_cases.kits.worker.compilers import cause_in_host, tools_at_hand
from gpucts_cases.kits.worker.programs import Program, Tensors, decoy, dense
from gpucts_cases.kits.worker.tracing import (
    COMPILE_OPTIONS,
    as_compiled,
    as_exported,
    as_meta_or_fake,
    without_data,
)
from gpucts_cases.tensors import Placed, damage, has_copy_on_write, outcome

BATCH = 3


def _mapped(program: Program, call: Call, seen: Observation) -> Tensors:
    """The call is one member of a batch. The variant says which, along which axis, and of which inputs."""
    variant, leaves = call.get("variant", 0), program.leaves()
    member, axis, shared = variant % BATCH, -(variant // BATCH % 2), variant // (2 * BATCH) % len(leaves)
    axes = [None if at and at == shared and not one.requires_grad else axis for at, one in enumerate(leaves)]
    batches = [
        one
        if along is None
        else torch.stack([one if n == member else decoy(one) for n in range(BATCH)], axis)
        for one, along in zip(leaves, axes, strict=True)
    ]
    return program.backward(torch.vmap(program.apply, tuple(axes))(*batches)[member], leaves)


def _transformed(program: Program, call: Call, seen: Observation) -> Tensors:
    """The Jacobian is that of three multiples of the loss, so that one of its rows is the gradient itself."""

    def loss(*inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert program.upstream is not None
        total = ((output := program.apply(*inputs)) * program.upstream).sum()
        return torch.stack([2 * total, total, -total]) if call["mode"] == "jacrev" else total, output

    found, output = getattr(torch.func, call["mode"])(loss, (*program.varied,), has_aux=True)(*program.inputs)
    return [output, *(one[1] if call["mode"] == "jacrev" else one for one in found)]


def _autocast(program: Program, call: Call, seen: Observation) -> Tensors:
    """An operator may be one of those that autocast runs in float32."""
    kind, dtype = program.inputs[0].device.type, getattr(torch, call["dtype"])
    with torch.autocast(kind, torch.float16 if dtype == torch.float16 and kind != "cpu" else torch.bfloat16):
        output = program.apply(*(leaves := program.leaves()))
    widened = output.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16)
    return program.backward(output.to(dtype) if widened else output, leaves)


def _inference(program: Program, call: Call, seen: Observation) -> Tensors:
    with torch.inference_mode():
        return (program.converted(dense) if call.get("variant", 0) % 2 else program).run()


def _deterministic(program: Program, call: Call, seen: Observation) -> Tensors:
    torch._C._set_deterministic_algorithms(True)  # the public switch takes a second to import
    try:
        return program.run()
    finally:
        torch._C._set_deterministic_algorithms(False)


def _changed_input(program: Program, call: Call, seen: Observation) -> Tensors:
    """Between the two passes, one input becomes zeros, which as an index send no pointer away."""
    way, changed = divmod(call.get("variant", 0), len(program.inputs))
    leaves = program.leaves()
    inputs = [dense(one) if at == changed else one for at, one in enumerate(leaves)]
    output, target = program.apply(*inputs), inputs[changed]
    with torch.no_grad():
        [target, target.view(-1), target.detach()][way % 3].zero_()
    try:
        return program.backward(output, leaves)
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
        return [output]


def _captured(program: Program, call: Call, seen: Observation) -> Tensors:
    """Captured on other values. If that is refused, the results are those of an eager call afterwards."""
    static, side, graph = program.converted(decoy), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    try:
        # The outer context restores the stream, which torch's own leaves set when a capture is invalid.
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
    **dict.fromkeys(["grad", "jacrev"], _transformed),
    "vmap": _mapped,
    "autocast": _autocast,
    "inference": _inference,
    "deterministic": _deterministic,
    "changed_input": _changed_input,
    "graph": _captured,
}


def run_in_mode(
    program: Program, call: Call, host: Host, placed: dict[str, Placed]
) -> tuple[Tensors, Observation]:
    """The output and the gradients, as far as the mode gives them, and what else it saw."""
    host.need(call["mode"])
    if host.backend != "cpu":
        torch.cuda.set_device(host.index)
    seen: Observation = {}
    try:
        results = _RUNNERS[call["mode"]](program, call, seen)
    except Unsupported:
        raise
    except Exception as error:
        if call["mode"] == "reduce_overhead":  # torch does not clean up after a ruined capture
            host.retire()
        generates_code = call["mode"] in ("inductor", "inductor_dynamic", "reduce_overhead")
        has_bfloat16 = any(one.tensor.dtype == torch.bfloat16 for one in placed.values())
        if cause := cause_in_host(error, host, generates_code, has_bfloat16):
            raise Unsupported(f"{call['mode']}: {cause}") from error
        raise
    if "refusal" in seen:
        host.retire()
    # A compiler may take pointers to whatever it likes.
    effects = [effect for effect in damage(placed) if "copy-on-write" not in effect]
    return results, seen | {"results": len(results), "side effects": effects}


def traced_outcome(compute: Callable[..., torch.Tensor], tensors: Tensors, call: Call, host: Host) -> str:
    """Whether a call without data gives "a result" or "an exception"."""
    host.need(call["mode"])

    def without_its_data() -> torch.Tensor:
        with without_data(call["mode"]) as like:
            return compute(*map(like, tensors))

    try:
        return str(outcome(without_its_data, host)["outcome"])
    except AssertionError:
        return "an exception"


def ask_abilities(call: Call, host: Host) -> Observation:
    return {"copy-on-write": has_copy_on_write(), "tools": tools_at_hand()}
