"""The steps of workloads, in plain torch. Their lines may use every name in worker/training.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from gpucts_cases.allocator.steps.base import Name
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Between, Creates, Step, Uses
from gpucts_reference.allocator import MIB
from gpucts_reference.allocator.workloads import Work, Workload

_NEVER_FULL = 2**20
"""So many entries in a history outlast any workload."""
Batch = Annotated[int, Between(1, 2**14)]
Mebibytes = Annotated[int, Between(1, 512)]
LiveGraph = Annotated[Name, Uses("graphs")]


@dataclass(frozen=True, kw_only=True)
class WorkloadStep(Step[Workload, Work]):
    neutral: ClassVar[bool] = False
    """It must change no result and no state, and is left out of the first pass."""
    needs_native_backend: ClassVar[bool] = False

    def take(self, model: Workload) -> Work:
        model.number += 1
        return self.apply(model)

    def apply(self, model: Workload) -> Work:
        return Work()

    def objection(self, model: Workload) -> str | None:
        return "a workload has one thread" if self.thread else None


def _limit(model: Workload, spare_mb: int) -> str:
    return f"memory_limit({spare_mb * MIB}, in_graphs={sum(model.graphs.values())})"


def _result(model: Workload, expression: str) -> str:
    return f"results[{model.number + 1}] = {expression}"


@dataclass(frozen=True, kw_only=True)
class Train(WorkloadStep):
    """Takes one training step. Its result is the model's parameters."""

    batch: Batch = 1
    autocast: Literal["float16", "bfloat16"] | None = None
    checkpoint: Literal["reentrant", "non_reentrant"] | None = None
    layers: Annotated[int, Between(1, 5)] = 5
    """How many of the model's first layers are checkpointed."""
    pinned: bool = False
    """The batch is pinned, and copied without blocking."""
    side_stream: bool = False
    """It is copied on another stream, as a prefetcher does."""

    def apply(self, model: Workload) -> Work:
        if self.checkpoint == "non_reentrant" and model.history_context == "all":
            model.situations.add("checkpoints_under_history")
        return Work(has_result=True)

    def code(self, model: Workload) -> Iterator[str]:
        copy = ".pin_memory().cuda(non_blocking=True)" if self.pinned else ".cuda()"
        load = f"batch = torch.randn({self.batch}, WIDTH){copy}"
        yield from within(["torch.cuda.stream(side)"] if self.side_stream else [], [load])
        if self.side_stream:
            yield "torch.cuda.current_stream().wait_stream(side)"
            yield "batch.record_stream(torch.cuda.current_stream())"
        forward = "model(batch)"
        if self.checkpoint:
            first, reentrant = f"model[:{self.layers}]", self.checkpoint == "reentrant"
            part = f"checkpoint({first}, batch.requires_grad_(), use_reentrant={reentrant})"
            forward = f"model[{self.layers}:]({part})"
        casting = [f'torch.autocast("cuda", torch.{self.autocast})'] if self.autocast else []
        yield from within(casting, [f"loss = {forward}.float().square().mean()"])
        yield "loss.backward()"
        yield "del batch, loss"
        yield _result(model, "update(model)")


@dataclass(frozen=True, kw_only=True)
class Rand(WorkloadStep):
    """Draws random numbers on the GPU."""

    def apply(self, model: Workload) -> Work:
        return Work(has_result=True)

    def code(self, model: Workload) -> Iterator[str]:
        yield _result(model, 'torch.rand(8, device="cuda").cpu()')


@dataclass(frozen=True, kw_only=True)
class CaptureModel(WorkloadStep):
    """Captures the model's forward pass, which takes a cuBLAS workspace and random state, as a graph."""

    graph: Annotated[Name, Creates("graphs")]
    output_mb: Mebibytes = 1
    forks: bool = False
    """Part of it runs on a second stream, which uses a temporary of the first."""
    frees: bool = False
    """A tensor from before the capture is freed inside it."""
    late: bool = False
    """The capture's stream starts late, as it does on a GPU that other processes keep busy."""
    waits: bool = True
    """The current stream then waits for the capture's."""

    def apply(self, model: Workload) -> Work:
        model.graphs[self.graph] = self.output_mb * MIB
        if self.forks:
            model.situations.add("forks_a_capture")
        if not self.waits:
            model.situations.add("overtakes_a_capture")
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        name, body = self.graph, [f"value = model(inputs[{self.graph}])"]
        if self.frees:
            body.append("del earlier")
        if self.forks:
            body += ["side.wait_stream(capturing)", "value.record_stream(side)"]
            body += within(["torch.cuda.stream(side)"], ["value = value.tanh()"])
            body += ["capturing.wait_stream(side)", "value.record_stream(capturing)"]
        body += [f"outputs[{name}] = value.repeat({self.output_mb * MIB // (4 * 16 * 64)}, 1)", "del value"]
        yield f'inputs[{name}] = torch.zeros(16, WIDTH, device="cuda")'
        if self.frees:
            yield f'earlier = torch.ones({MIB}, device="cuda")'
        yield f"graphs[{name}] = {'LateGraph' if self.late else 'torch.cuda.CUDAGraph'}()"
        yield from within(["torch.no_grad()", f"torch.cuda.graph(graphs[{name}], stream=capturing)"], body)
        if self.waits:
            yield "torch.cuda.current_stream().wait_stream(capturing)"


@dataclass(frozen=True, kw_only=True)
class ReplayModel(WorkloadStep):
    """Replays a graph on a new input. Its result is the two ends of the output."""

    graph: LiveGraph

    def apply(self, model: Workload) -> Work:
        model.replayed.add(self.graph)
        model.situations.add("replays_a_graph")
        return Work(has_result=True, graph_bytes=sum(model.graphs[name] for name in model.replayed))

    def code(self, model: Workload) -> Iterator[str]:
        yield f"inputs[{self.graph}].normal_()"
        yield f"graphs[{self.graph}].replay()"
        yield _result(model, f"torch.cat([outputs[{self.graph}][:16], outputs[{self.graph}][-16:]]).cpu()")


@dataclass(frozen=True, kw_only=True)
class DropModelGraph(WorkloadStep):
    """Drops a graph, with its input and its output."""

    graph: LiveGraph

    def apply(self, model: Workload) -> Work:
        if self.graph not in model.replayed:
            model.situations.add("frees_unreplayed_output")
        del model.graphs[self.graph]
        model.replayed.discard(self.graph)
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        yield f"del outputs[{self.graph}], inputs[{self.graph}], graphs[{self.graph}]"


@dataclass(frozen=True, kw_only=True)
class RunCompiled(WorkloadStep):
    """Calls the model through torch.compile's CUDA graph trees, which warm up, capture and then replay."""

    needs_native_backend = True

    batch: Batch = 1

    def apply(self, model: Workload) -> Work:
        model.situations.add("compiles")
        return Work(has_result=True)

    def code(self, model: Workload) -> Iterator[str]:
        if "compiles" not in model.situations:
            yield 'compiled = torch.compile(without_dropout(model), backend="cudagraphs", dynamic=False)'
        yield "torch.compiler.cudagraph_mark_step_begin()"
        call = _result(model, f"compiled(torch.randn({self.batch}, WIDTH).cuda()).cpu()")
        yield from within(["torch.no_grad()"], [call])


@dataclass(frozen=True, kw_only=True)
class _Neutral(WorkloadStep):
    neutral = True


@dataclass(frozen=True, kw_only=True)
class RecordHistory(_Neutral):
    """Switches the memory history on in one of its modes, or off."""

    needs_native_backend = True

    enabled: Literal["all", "state"] | None = "all"
    context: Literal["all", "alloc", "state"] | None = "all"
    stacks: Literal["python", "all"] = "python"
    max_entries: Annotated[int, Between(1)] = _NEVER_FULL
    annotations: bool = False

    def apply(self, model: Workload) -> Work:
        model.history_context = self.context if self.enabled else None
        limit = self.max_entries if self.enabled == "all" else 1
        if not self.enabled:
            model.history_full_at = 0
        elif limit < model.history_full_at:
            model.situations.add("lowers_history_limit")
        elif limit < _NEVER_FULL:
            model.history_full_at = limit
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        arguments = f"{self.enabled!r}, {self.context!r}, {self.stacks!r}, {self.max_entries}"
        annotations = ", global_record_annotations=True" if self.annotations else ""
        yield f"torch.cuda.memory._record_memory_history({arguments}{annotations})"


@dataclass(frozen=True, kw_only=True)
class Inspect(_Neutral):
    """Takes a snapshot, dumps one, prints the summary, or attaches OOM observers."""

    needs_native_backend = True

    way: Literal["snapshot", "dump", "summary", "oom_observer"] = "snapshot"

    def code(self, model: Workload) -> Iterator[str]:
        if self.way == "dump":
            yield from within(
                ["tempfile.NamedTemporaryFile() as file"], ["torch.cuda.memory._dump_snapshot(file.name)"]
            )
        else:
            yield {
                "snapshot": "torch.cuda.memory._snapshot()",
                "summary": "torch.cuda.memory_summary()",
                "oom_observer": "take_oom_observer_calls()",
            }[self.way]


@dataclass(frozen=True, kw_only=True)
class StartProfiler(_Neutral):
    """Starts the profiler, with its memory events."""

    with_stack: bool = False

    def can_run(self, model: Workload) -> bool:
        return not model.profiling

    def apply(self, model: Workload) -> Work:
        model.profiling = True
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        # torch.profiler would start CUPTI, which writes to the kernel's log on hosts that restrict it.
        options = f"profile_memory=True, record_shapes=True, with_stack={self.with_stack}"
        yield f"profiler = torch.autograd.profiler_legacy.profile({options})"
        yield "profiler.__enter__()"


@dataclass(frozen=True, kw_only=True)
class StopProfiler(_Neutral):
    """Stops the profiler."""

    def can_run(self, model: Workload) -> bool:
        return model.profiling

    def apply(self, model: Workload) -> Work:
        model.profiling = False
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        yield "profiler.__exit__(None, None, None)"
        yield "del profiler"


@dataclass(frozen=True, kw_only=True)
class Scribble(_Neutral):
    """Fills new blocks with NaN and frees them, which spoils any memory that is wrongly taken for free."""

    empty_cache: bool = False
    """First."""

    def code(self, model: Workload) -> Iterator[str]:
        if self.empty_cache:
            yield "torch.cuda.empty_cache()"
        yield "sizes = [2**7, 2**10, 2**17, 2**22] * 4"
        yield "for stream in side, capturing, torch.cuda.current_stream():"
        yield '    with torch.cuda.stream(stream), torch.profiler.record_function("scribble"):'
        yield '        [torch.full([size], torch.nan, device="cuda") for size in sizes]'


@dataclass(frozen=True, kw_only=True)
class SetOptions(_Neutral):
    """Changes the allocator's options at run time."""

    needs_native_backend = True

    settings: dict[str, Any]

    def code(self, model: Workload) -> Iterator[str]:
        text = ",".join(f"{name}:{value}" for name, value in self.settings.items() if value is not None)
        yield f"torch.cuda.memory._set_allocator_settings({text!r})"


@dataclass(frozen=True, kw_only=True)
class FailRequest(_Neutral):
    """Asks for more memory than a limit allows: for a new tensor, or to resize one in any of three ways."""

    way: Literal["empty", "resize", "resize_storage", "out"] = "empty"

    def apply(self, model: Workload) -> Work:
        if self.way in ("resize", "out"):
            model.situations.add("fails_to_resize")
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        request = {
            "empty": 'torch.empty(2**30, device="cuda")',
            "resize": "buffer.resize_(2**30)",
            "resize_storage": "buffer.untyped_storage().resize_(2**32)",
            "out": 'torch.add(torch.ones(1, device="cuda").expand(2**30), 1, out=buffer)',
        }[self.way]
        yield from within([_limit(model, 64), "must_raise(torch.cuda.OutOfMemoryError)"], [request])


@dataclass(frozen=True, kw_only=True)
class FailBackward(_Neutral):
    """Raises an exception in the middle of a backward pass."""

    def code(self, model: Workload) -> Iterator[str]:
        yield from within(["must_raise(UserError)"], ["try_batch(model, 512, fails_in_backward=True)"])


@dataclass(frozen=True, kw_only=True)
class FitBatch(_Neutral):
    """Halves a batch until a training step fits under a memory limit."""

    spare_mb: Annotated[int, Between(64, 512)] = 64

    def code(self, model: Workload) -> Iterator[str]:
        yield from within([_limit(model, self.spare_mb)], ["halve_until_it_fits(model, 2**21)"])


@dataclass(frozen=True, kw_only=True)
class FailCapture(_Neutral):
    """Captures the model, and then raises an exception in the capture or makes the driver invalidate it."""

    invalid: bool = False

    def apply(self, model: Workload) -> Work:
        if self.invalid:
            model.situations.add("invalid_capture")
        return Work()

    def code(self, model: Workload) -> Iterator[str]:
        # torch leaves the capture's stream current when the capture is invalid.
        error = "RuntimeError, is_capture_error" if self.invalid else "UserError"
        contexts = [f"must_raise({error})", "torch.cuda.stream(capturing)", "torch.no_grad()"]
        failure = "capturing.synchronize()" if self.invalid else "raise UserError"
        capture = within(
            ["torch.cuda.graph(torch.cuda.CUDAGraph(), stream=capturing)"],
            ['model(torch.ones(16, WIDTH, device="cuda"))', failure],
        )
        yield from within(contexts, capture)
