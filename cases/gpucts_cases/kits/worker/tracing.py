"""The modes that trace a program: meta and fake tensors, torch.compile and torch.export."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from gpucts.host import Call, Observation, Unsupported
from gpucts_cases.kits.worker.programs import Program, Tensors, decoy, decoy_in_same_layout

COMPILE_OPTIONS: dict[str, dict[str, Any]] = {
    "aot_eager": {"backend": "aot_eager", "dynamic": False},
    "dynamic": {"backend": "aot_eager", "dynamic": True},
    "inductor": {"dynamic": False},
    "inductor_dynamic": {"dynamic": True},
    "reduce_overhead": {"mode": "reduce-overhead", "dynamic": False},
}
_NO_META_KERNEL = re.compile("'Meta' backend|with Meta tensors|UnsupportedOperatorException")
_RUNS_BEFORE_REPLAY = 2
_MOST_USES = 32
"""Of one compiled function. Each may compile it again, and Dynamo limits how often."""
_compiled: dict[str, list[Any]] = {}


@contextmanager
def without_data(mode: str, needs_kernel: bool = False) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Gives the function that makes a meta or fake tensor from a real one.

    With `needs_kernel`, a missing meta kernel is an error like any other.
    """

    def like(one: torch.Tensor) -> torch.Tensor:
        device = "meta" if mode == "meta" else one.device
        return torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=device)

    try:
        with (
            nullcontext()
            if mode == "meta"
            else torch._subclasses.FakeTensorMode(allow_fallback_kernels=False)
        ):
            yield like
    except RuntimeError as error:
        if not needs_kernel and _NO_META_KERNEL.search(repr(error)):
            raise Unsupported(
                "this torch has no meta kernel for the operator, or for its gradient"
            ) from error
        raise


def _metadata(tensor: torch.Tensor) -> dict[str, Any]:
    strides = [step if size > 1 else None for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return {"shape": [*tensor.shape], "dtype": str(tensor.dtype), "strides": strides * bool(tensor.numel())}


def traced_and_real(program: Program, mode: str) -> list[dict[str, Any]]:
    """For the output and each gradient: its shape, dtype and strides without data, and in eager."""
    real = program.run()
    try:
        with without_data(mode, program.has_meta_kernels) as like:
            empty = program.converted(like)
            traced = [empty.apply(*(leaves := empty.leaves()))]
            if traced[0].shape == real[0].shape:
                traced = empty.backward(traced[0], leaves)
    except Unsupported:
        raise
    except Exception as error:
        return [{"traced": {"shape": f"{type(error).__name__}: {error}"}, "eager": _metadata(real[0])}]
    return [{"traced": _metadata(a), "eager": _metadata(b)} for a, b in zip(traced, real, strict=False)]


def as_meta_or_fake(program: Program, call: Call, seen: Observation) -> Tensors:
    seen["metadata"] = traced_and_real(program, call["mode"])
    return []


def _is_safe_to_trace(program: Program, seen: Observation) -> bool:
    """With a wrong shape or dtype, a generated kernel could write out of bounds."""
    folder = os.path.join(tempfile.gettempdir(), "compiled")  # within the run's own
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=os.path.join(folder, "triton"))
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # for the compiler's own processes
    seen["metadata"] = traced_and_real(program, "fake")
    for pair in seen["metadata"]:
        del pair["eager"]["strides"]
        pair["traced"].pop("strides", None)
    return all(pair["traced"] == pair["eager"] for pair in seen["metadata"])


class Model(torch.nn.Module):
    """It goes on to use the result and its shape, as a real one would."""

    def __init__(self, apply: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.operator = apply

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.operator(*inputs)
        return output, -output.detach(), torch.zeros(output.shape, device=output.device)


def _run_model(model: Callable[..., Any], program: Program, seen: Observation) -> Tensors:
    output, negated, zeros = model(*(leaves := program.leaves()))
    seen["shape used"] = [[*zeros.shape], [*output.shape]]
    seen["result used"] = bool(((negated == -output) | (negated.isnan() & output.isnan())).all())
    return [one.detach().clone() for one in program.backward(output, leaves)]


def as_compiled(program: Program, call: Call, seen: Observation) -> Tensors:
    if not _is_safe_to_trace(program, seen):
        return []
    import torch._dynamo

    options = COMPILE_OPTIONS[call["mode"]]
    kinds = [one.ndim if options["dynamic"] else (one.shape, one.stride()) for one in program.inputs]
    key = repr((options, program.name, kinds, [(one.dtype, one.requires_grad) for one in program.leaves()]))
    if key not in _compiled or len(_compiled[key]) > _MOST_USES:
        _compiled.clear()
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        torch._dynamo.config.cache_size_limit = 2 * _MOST_USES
        model = torch.compile(Model(program.apply), fullgraph=True, **options)
        if options["dynamic"]:
            model(*replace(program, inputs=program.grown(program.inputs)).leaves())
        for _ in range(_RUNS_BEFORE_REPLAY * ("mode" in options)):
            _run_model(model, program.converted(decoy_in_same_layout), {})
        _compiled[key] = [model]
    _compiled[key].append(model := _compiled[key][0])
    results, counters = _run_model(model, program, seen), torch._dynamo.utils.counters
    seen["fell back"] = not counters["stats"]["unique_graphs"]
    seen["left out"] = bool(counters["inductor"]["cudagraph_skips"])
    return results


def as_exported(program: Program, call: Call, seen: Observation) -> Tensors:
    if not _is_safe_to_trace(program, seen):
        return []
    examples, free = [*map(decoy, program.inputs)], None
    if call["mode"] == "export_dynamic":
        examples = program.grown(examples)
        auto = torch.export.Dim.AUTO
        free = (tuple({at: auto for at, size in enumerate(one.shape) if size > 1} for one in examples),)
    leaves = replace(program, inputs=examples).leaves()
    exported = torch.export.export(Model(program.apply), tuple(leaves), dynamic_shapes=free)
    return _run_model(exported.module(), program, seen)
