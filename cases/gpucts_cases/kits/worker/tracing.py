"""The modes that trace a program: meta and fake tensors, torch.compile and torch.export."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from gpucts.host import Call, Observation, Unsupported
from gpucts_cases.kits.worker.null_pointers import NullPointerGuard
from gpucts_cases.kits.worker.programs import (
    Program,
    Tensors,
    with_other_values,
    with_other_values_in_same_layout,
)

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
"""How often one compiled model is used. Each use may recompile it, and Dynamo limits recompilations."""


@dataclass
class _CompiledModel:
    model: Callable[..., Any]
    uses: int = 0


_last_compiled: dict[str, _CompiledModel] = {}
"""At most one model, under a key that describes its program and options."""


@contextmanager
def without_data(mode: str, needs_kernel: bool = False) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yields a function that makes a meta or fake tensor from a real one.

    A missing meta kernel raises `Unsupported`, unless `needs_kernel` makes it an error like any other.
    """

    def convert(real: torch.Tensor) -> torch.Tensor:
        device = "meta" if mode == "meta" else real.device
        return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)

    try:
        if mode == "meta":
            yield convert
        else:
            with torch._subclasses.FakeTensorMode(allow_fallback_kernels=False):
                yield convert
    except RuntimeError as error:
        if not needs_kernel and _NO_META_KERNEL.search(repr(error)):
            raise Unsupported(
                "this torch has no meta kernel for the operator, or for its gradient"
            ) from error
        raise


def _metadata(tensor: torch.Tensor) -> dict[str, Any]:
    """Strides mean nothing on an axis of size 1 or in an empty tensor, so those are left out."""
    strides = [step if size > 1 else None for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return {
        "shape": [*tensor.shape],
        "dtype": str(tensor.dtype),
        "strides": strides if tensor.numel() else [],
    }


def traced_and_real(program: Program, mode: str) -> list[dict[str, Any]]:
    """Returns the shape, dtype and strides of the output and each gradient, without data and in eager."""
    real, guard = program.run(), NullPointerGuard() if program.is_users else None
    try:
        with (
            without_data(mode, program.has_meta_kernels or program.is_users) as convert,
            guard or nullcontext(),
        ):
            converted = program.converted(convert)
            leaves = converted.leaves()
            traced = [converted.apply(*leaves)]
            if traced[0].shape == real[0].shape:
                traced = converted.backward(traced[0], leaves)
    except Unsupported:
        raise
    except Exception as error:
        if program.is_users:
            raise
        name = type(error).__name__
        return [{"traced": {"shape": f"{name}: {error}"}, "eager": _metadata(real[0]), "exception": name}]
    pairs = [{"traced": _metadata(a), "eager": _metadata(b)} for a, b in zip(traced, real, strict=False)]
    if guard and not guard.saw_custom_operator:  # the strides are torch's choice, not the user's
        for pair in pairs:
            pair["eager"]["strides"] = pair["traced"]["strides"] = []
    return pairs


def as_meta_or_fake(program: Program, call: Call, seen: Observation) -> Tensors:
    seen["metadata"] = traced_and_real(program, call["mode"])
    return []


def _use_temporary_caches() -> None:
    folder = os.path.join(tempfile.gettempdir(), "compiled")  # the run removes its temporary folder
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=os.path.join(folder, "triton"))
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # for the compiler's own processes


def _is_safe_to_trace(program: Program, seen: Observation) -> bool:
    """Checks fake tensors first: with a wrong shape or dtype, generated code could write out of bounds."""
    try:
        seen["metadata"] = traced_and_real(program, "fake")
    except Exception:
        if program.is_users:  # the compiler may manage more, such as shapes that depend on the data
            return True
        raise
    for pair in seen["metadata"]:
        del pair["eager"]["strides"]
        pair["traced"].pop("strides", None)
    return all(pair["traced"] == pair["eager"] for pair in seen["metadata"])


class Model(torch.nn.Module):
    """Calls the operator, and then uses its result and the result's shape, as a real model would."""

    def __init__(self, apply: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.operator = apply

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.operator(*inputs)
        return output, -output.detach(), torch.zeros(output.shape, device=output.device)


def _run_model(model: Callable[..., Any], program: Program, seen: Observation) -> Tensors:
    leaves = program.leaves()
    output, negated, zeros = model(*leaves)
    seen["shape used"] = [[*zeros.shape], [*output.shape]]
    seen["result used"] = bool(((negated == -output) | (negated.isnan() & output.isnan())).all())
    return [one.detach().clone() for one in program.backward(output, leaves)]


def _compile(program: Program, options: dict[str, Any]) -> Callable[..., Any]:
    """Compiles the program from scratch, and warms it up on inputs other than those that are checked."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.config.cache_size_limit = 2 * _MOST_USES
    model: Callable[..., Any] = torch.compile(Model(program.apply), fullgraph=True, **options)
    if options["dynamic"]:
        model(*replace(program, inputs=program.resize(program.inputs)).leaves())
    if options.get("mode") == "reduce-overhead":
        for _ in range(_RUNS_BEFORE_REPLAY):
            _run_model(model, program.converted(with_other_values_in_same_layout), {})
    return model


def as_compiled(program: Program, call: Call, seen: Observation) -> Tensors:
    _use_temporary_caches()
    if not _is_safe_to_trace(program, seen):
        return []
    import torch._dynamo

    options = COMPILE_OPTIONS[call["mode"]]
    sizes = [one.ndim if options["dynamic"] else (one.shape, one.stride()) for one in program.inputs]
    key = repr((options, program.name, sizes, [(one.dtype, one.requires_grad) for one in program.leaves()]))
    if key not in _last_compiled or _last_compiled[key].uses >= _MOST_USES:
        _last_compiled.clear()
        _last_compiled[key] = _CompiledModel(_compile(program, options))
    compiled = _last_compiled[key]
    compiled.uses += 1
    results = _run_model(compiled.model, program, seen)
    counters = torch._dynamo.utils.counters
    seen["fell back"] = not counters["stats"]["unique_graphs"]
    seen["graph skipped"] = bool(counters["inductor"]["cudagraph_skips"])
    return results


def as_exported(program: Program, call: Call, seen: Observation) -> Tensors:
    _use_temporary_caches()
    if not _is_safe_to_trace(program, seen):
        return []
    examples, dynamic_shapes = [*map(with_other_values, program.inputs)], None
    if call["mode"] == "export_dynamic":
        examples = program.resize(examples)
        auto = torch.export.Dim.AUTO
        dynamic_shapes = (
            tuple({at: auto for at, size in enumerate(one.shape) if size > 1} for one in examples),
        )
    leaves = replace(program, inputs=examples).leaves()
    exported = torch.export.export(Model(program.apply), tuple(leaves), dynamic_shapes=dynamic_shapes)
    return _run_model(exported.module(), program, seen)
