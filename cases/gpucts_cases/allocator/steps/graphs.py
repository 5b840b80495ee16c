"""Steps that capture, replay and drop CUDA graphs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from gpucts_cases.allocator.steps.base import (
    WAIT,
    AllocatorStep,
    Name,
    NewBlock,
    StreamNumber,
    new_pool,
    on_stream,
)
from gpucts_cases.kits.steps.lines import for_the_checks, within
from gpucts_cases.kits.steps.step import Between, Creates, Positive, Uses, Whole
from gpucts_cases.kits.steps.threads import NEW_THREAD
from gpucts_reference.allocator.model import REPLAYED, STREAMS, Block, Effects, Graph, Model, OpenCapture

CaptureMode = Literal["thread_local", "relaxed", "global"]
CAPTURE_MODES: tuple[CaptureMode, ...] = get_args(CaptureMode)
LiveGraph = Annotated[Name, Uses("graphs")]


@dataclass(frozen=True, kw_only=True)
class _StartsACapture(AllocatorStep):
    graph: Annotated[Name, Creates("graphs")]
    pool: Name | None = None

    def objection(self, model: Model) -> str | None:
        kind = model.pool_kinds.get(model.pools.get(-1 if self.pool is None else self.pool))
        if kind in ("use_on_oom", "pluggable"):
            return f"a graph cannot rely on the memory of a {kind} pool"
        if model.injection:
            return "a capture may run out of memory only once it has begun"
        return super().objection(model)

    def _new_graph(self, model: Model) -> Graph:
        model.reusable_graphs = max(0, model.reusable_graphs - 1)
        return Graph(model.number if self.pool is None else model.pool_named(self.pool), [])

    def _new_graph_code(self, model: Model) -> Iterator[str]:
        """Leaves the id of a pool for it in `handle`."""
        graph = "reusable_graphs.pop()" if model.reusable_graphs else "torch.cuda.CUDAGraph()"
        yield f"graphs[{self.graph}] = {graph}"
        if self.pool is None:
            yield "handle = torch.cuda.graph_pool_handle()"
            yield for_the_checks(f"pool_numbers[handle] = {model.number + 1}")
        else:
            yield from new_pool(model, self.pool)
            yield f"handle = pools[{self.pool}].id"


@dataclass(frozen=True, kw_only=True)
class Capture(_StartsACapture):
    """Captures a whole graph with torch.cuda.graph. It writes a temporary, and copies that to a new block."""

    feature = None

    block: NewBlock
    size: Positive
    extra: Whole = 0
    """By so many bytes the temporary is larger than the block."""
    stream: StreamNumber = 1
    pool_of: Annotated[Name | None, Uses("graphs")] = None
    """A graph whose pool it shares."""
    failure: Literal["exception", "synchronize"] | None = None

    def __post_init__(self) -> None:
        if self.pool is not None and self.pool_of is not None:
            raise ValueError("a capture takes pool or pool_of")

    def can_run(self, model: Model) -> bool:
        return model.limit is None and super().can_run(model)

    def apply(self, model: Model) -> Effects:
        graph = self._new_graph(model)
        if self.pool_of is not None:
            graph.pool = model.graphs[self.pool_of].pool
        temporary = Block(self.size + self.extra, self.stream, graph.pool, model.number, None)
        block = Block(self.size, self.stream, graph.pool, model.number, model.number)
        graph.writes = [temporary, block]
        if not self.failure:
            model.graphs[self.graph], model.blocks[self.block] = graph, block
        return Effects(
            allocated=[temporary, block],
            freed=[temporary, block] if self.failure else [temporary],
            may_release=True,  # torch.cuda.graph empties the cache
            starts_capture=True,
            defers_frees=True,
            capture_failure=self.failure,
        )

    def code(self, model: Model) -> Iterator[str]:
        graph, block, number = f"graphs[{self.graph}]", f"blocks[{self.block}]", model.number + 1
        # A graph that fails cannot say which pool it has made, so it is given one.
        makes_its_pool = self.pool is None and self.pool_of is None and not self.failure
        handle = (
            "None"
            if makes_its_pool
            else "handle"
            if self.pool_of is None
            else f"graphs[{self.pool_of}].pool()"
        )
        contexts = [f"torch.cuda.graph({graph}, {handle}, streams[{self.stream}])"]
        body = [
            f"temporary, {block} = empty({self.size + self.extra}), empty({self.size})",
            f"write(kernels, temporary, {REPLAYED + number})",
            f"write(kernels, temporary[:{self.size}], {REPLAYED + number})",
            f"{block}.copy_(temporary[:{self.size}])",
        ]
        if self.failure == "exception":
            body.append("raise UserError")
        elif self.failure == "synchronize":
            body.append(f"streams[{self.stream}].synchronize()")
            # torch leaves the capture's stream current when the capture is invalid.
            contexts.insert(0, f"torch.cuda.stream(streams[{self.stream}])")
        yield from self._new_graph_code(model)
        yield from within(contexts, body)
        if self.failure:
            yield "results.invalid_capture_succeeded = True"
            return
        if makes_its_pool:
            yield for_the_checks(f"pool_numbers[{graph}.pool()] = {number}")
        yield from on_stream(self.stream, f"write(kernels, {block}, {number})")
        yield "del temporary"

    def code_after_failure(self, model: Model) -> Iterator[str]:
        yield from super().code_after_failure(model)
        yield "temporary = None"

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        yield from super().needs(settings)
        if self.failure == "synchronize":
            yield "invalid captures"


@dataclass(frozen=True, kw_only=True)
class BeginCapture(_StartsACapture):
    """Begins a capture on one or two streams. The steps that follow are inside it, or beside it."""

    streams: list[Annotated[int, Between(1, STREAMS - 1)]]
    mode: CaptureMode

    def __post_init__(self) -> None:
        if not self.streams:
            raise ValueError("a capture needs a stream")

    def apply(self, model: Model) -> Effects:
        model.capture = OpenCapture(self.graph, self._new_graph(model), self.thread, self.streams, self.mode)
        return Effects(starts_capture=True, waits_first=True)

    def code(self, model: Model) -> Iterator[str]:
        first, *others = self.streams
        yield from WAIT
        yield from self._new_graph_code(model)
        yield from on_stream(
            first, f"graphs[{self.graph}].capture_begin(handle, capture_error_mode={self.mode!r})"
        )
        yield from (f"streams[{other}].wait_stream(streams[{first}])" for other in others)

    def objection(self, model: Model) -> str | None:
        if self.thread == NEW_THREAD:
            return "its thread would end inside the capture"
        if model.limit is not None:
            return "a capture may run out of memory only once it has begun"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class EndCapture(AllocatorStep):
    """Ends the capture and replays its graph, or with `abandon` resets and drops it in mid-capture."""

    allowed_in_capture = may_replay = True

    abandon: bool = False

    def can_run(self, model: Model) -> bool:
        return model.capture is not None

    def apply(self, model: Model) -> Effects:
        if self.abandon:
            return self.apply_failed(model)
        assert model.capture
        graph = model.graphs[model.capture.name] = model.capture.graph
        model.capture = None
        model.replay(graph)
        return Effects(defers_frees=True, replayed=graph)

    def apply_failed(self, model: Model) -> Effects:
        return Effects(freed=model.discard_capture(), defers_frees=True)

    def code(self, model: Model) -> Iterator[str]:
        capture = _open_capture(model)
        ending = f"graphs[{capture.name}].{'reset' if self.abandon else 'capture_end'}()"
        yield from on_stream(capture.streams[0], *_join_streams(capture), ending)
        yield from (
            discard_capture_code(model) if self.abandon else _replay(model, capture.name, capture.graph)
        )

    def code_after_failure(self, model: Model) -> Iterator[str]:
        return discard_capture_code(model)


@dataclass(frozen=True, kw_only=True)
class Replay(AllocatorStep):
    """Replays a graph, and writes the other blocks in its pool anew."""

    feature = None
    may_replay = True

    graph: LiveGraph

    def apply(self, model: Model) -> Effects:
        model.replay(model.graphs[self.graph])
        return Effects(replayed=model.graphs[self.graph])

    def code(self, model: Model) -> Iterator[str]:
        return _replay(model, self.graph, model.graphs[self.graph])


@dataclass(frozen=True, kw_only=True)
class DropGraph(AllocatorStep):
    """Drops a graph, with `replaying` while a replay is still queued."""

    feature = None
    allowed_beside_capture = works_from_any_gpu = may_replay = True

    graph: LiveGraph
    reset: bool = False
    """The object is reset and lives on, so it must hold nothing."""
    again: bool = False
    """After the reset, the next capture uses that object."""
    replaying: bool = False

    def apply(self, model: Model) -> Effects:
        graph = model.graphs.pop(self.graph)
        if self.reset and self.again:
            model.reusable_graphs += 1
        if self.replaying:
            model.replay(graph)
        return Effects(replayed=graph if self.replaying else None)

    def code(self, model: Model) -> Iterator[str]:
        if self.replaying:  # only the drop is from any GPU
            replay = _replay(model, self.graph, model.graphs[self.graph], delayed=True)
            yield from within(["torch.cuda.device(gpu)"], replay)
        if self.reset:
            yield f"graphs[{self.graph}].reset()"
            yield f"{'reusable_graphs' if self.again else 'reset_graphs'}.append(graphs[{self.graph}])"
        yield f"del graphs[{self.graph}]"

    def objection(self, model: Model) -> str | None:
        return "it waits for the GPU" if self.replaying and model.capture else super().objection(model)

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        if self.reset or self.replaying:
            yield "programs"


def abort_capture_code(model: Model) -> Iterator[str]:
    """Ends a capture that the driver has invalidated."""
    capture = _open_capture(model)
    ending = within(["ignoring_capture_errors()"], [f"graphs[{capture.name}].capture_end()"])
    yield from on_stream(capture.streams[0], *_join_streams(capture, may_fail=True), *ending)
    yield from discard_capture_code(model)


def discard_capture_code(model: Model) -> Iterator[str]:
    capture = _open_capture(model)
    yield from on_stream(capture.streams[0], f"del graphs[{capture.name}]")
    yield from (
        f"del blocks[{name}]" for name, block in model.blocks.items() if block in capture.graph.writes
    )


def _open_capture(model: Model) -> OpenCapture:
    assert model.capture
    return model.capture


def _join_streams(capture: OpenCapture, may_fail: bool = False) -> Iterator[str]:
    first, *others = capture.streams
    if others:
        waits = (f"streams[{first}].wait_stream(streams[{other}])" for other in others)
        yield from within(["ignoring_capture_errors()"] if may_fail or capture.disturbed else [], waits)


def _replay(model: Model, name: int, graph: Graph, delayed: bool = False) -> Iterator[str]:
    if graph.lost_its_memory:
        yield "pass  # the graph has lost its memory, so a replay would fault the GPU"
        return
    yield "torch.cuda.synchronize()"  # queued work may read the pool too
    if delayed:
        yield "kernels.keep_busy(BUSY_CYCLES)"
    yield f"graphs[{name}].replay()"
    for other, block in model.blocks.items():
        if block.pool == graph.pool and block not in graph.writes:
            yield f"write(kernels, blocks[{other}], {model.number + 1})"
