"""The steps of another language: copies on several streams and GPUs, with only the waits that they need."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, get_args

from gpucts_cases.allocator.steps.base import Name, StreamNumber
from gpucts_cases.kits.steps.step import Between, Creates, Positive, Step, Uses, Whole
from gpucts_reference.allocator.transfers import (
    HOST,
    PERIOD,
    Access,
    Buffers,
    Change,
    Copied,
    Filled,
    Grown,
    ReadBack,
    Stream,
)

Home = Literal["card", "peer", "pinned"]
"""The GPU under test, a second GPU, or pinned host memory."""
HOMES: tuple[Home, ...] = get_args(Home)
Way = Literal[
    "wait_stream",
    "wait_event",
    "synchronize",
    "event_synchronize",
    "device_synchronize",
    "query",
    "event_query",
]
WAYS: tuple[Way, ...] = get_args(Way)
_WAITS = {
    "wait_stream": ["{waiter}.wait_stream({stream})"],
    "wait_event": ["{event}.record({stream})", "{waiter}.wait_event({event})"],
    "synchronize": ["{stream}.synchronize()"],
    "event_synchronize": ["{event}.record({stream})", "{event}.synchronize()"],
    "device_synchronize": ["torch.cuda.synchronize({stream}.device)"],
    "query": ["while not {stream}.query(): pass"],
    "event_query": ["{event}.record({stream})", "while not {event}.query(): pass"],
}
_BUSY_CYCLES = 3_000_000
_SPARE_STREAM = 3
"""For captures and pauses."""
LiveBuffer = Annotated[Name, Uses("sizes")]
Size = Annotated[int, Between(1, 2**28)]
Delay = Annotated[int, Between(0, 200)]
"""In units of 1.5 ms."""


@dataclass(frozen=True, kw_only=True)
class TransferStep(Step[Buffers, Change]):
    """Its code is the waits and the record_stream calls that its accesses need, and then its `statement`."""

    has_delays: ClassVar[tuple[str, ...]] = ()

    def accesses(self, model: Buffers) -> list[Access]:
        return []

    def statement(self, model: Buffers) -> Iterator[str]:
        raise NotImplementedError

    @property
    def way_to_wait(self) -> Way:
        return "synchronize"

    def take(self, model: Buffers) -> Change:
        model.number += 1
        accesses = self.accesses(model)
        model.note(accesses, self.way_to_wait)
        on_gpus = [access.by.home for access in accesses if access.by != HOST]
        if on_gpus and not self.thread:
            model.current_gpu = on_gpus[0]
        return self.apply(model)

    def code(self, model: Buffers) -> Iterator[str]:
        accesses = self.accesses(model)
        for access, waits in zip(accesses, model.waits_for(accesses, self.way_to_wait), strict=True):
            for waiter, stream, way in waits:
                names = {"waiter": _name(waiter), "stream": _name(stream), "event": f"{stream.home}_event"}
                yield from (line.format(**names) for line in _WAITS[way])
            if recorded := model.stream_to_record(access):
                yield f"buffers[{access.buffer}]{access.part}.record_stream({_name(recorded)})"
        yield from self.statement(model)


@dataclass(frozen=True, kw_only=True)
class _OnAStream(TransferStep):
    has_delays: ClassVar[tuple[str, ...]] = ("late",)

    stream: StreamNumber = 0
    wait: Way = "wait_stream"
    late: Delay = 0
    """Slow work is queued ahead of it."""

    @property
    def way_to_wait(self) -> Way:
        return self.wait

    def _on_its_streams(self, model: Buffers, line: str) -> Iterator[str]:
        """A copy between GPUs runs on the source's current stream, in step with the target's."""
        streams = [each.by for each in reversed(self.accesses(model)) if each.by != HOST]
        yield from (f"torch.cuda.set_stream({_name(stream)})" for stream in dict.fromkeys(streams))
        if streams:
            yield from _delay(self.late)
        yield line


@dataclass(frozen=True, kw_only=True)
class New(_OnAStream):
    """Allocates a buffer, and fills it."""

    buffer: Annotated[Name, Creates("homes")]
    size: Size
    home: Home = "card"

    def accesses(self, model: Buffers) -> list[Access]:
        return [
            Access(
                self.buffer, HOST if self.home == "pinned" else Stream(self.home, self.stream), writes=True
            )
        ]

    def apply(self, model: Buffers) -> Change:
        model.sizes[self.buffer], model.homes[self.buffer] = self.size, self.home
        model.made_on[self.buffer] = model.stream_for(self.buffer, self.stream)
        return Filled(self.buffer, self.size)

    def statement(self, model: Buffers) -> Iterator[str]:
        where = "pin_memory=True" if self.home == "pinned" else 'device="cuda"'
        contents = f"noise[{self.home!r}][{(model.number + 1) % PERIOD}:][:{self.size}]"
        empty = f"torch.empty({self.size}, dtype=torch.uint8, {where})"
        return self._on_its_streams(model, f"buffers[{self.buffer}] = {empty}.copy_({contents})")


@dataclass(frozen=True, kw_only=True)
class Copy(_OnAStream):
    """Copies part of one buffer to another without blocking, with `graph` by replaying a captured copy."""

    has_delays = ("late", "slow")

    source: LiveBuffer
    start: Whole = 0
    target: LiveBuffer
    at: Whole = 0
    count: Positive
    graph: bool = False
    slow: Delay = 0
    """Slow work inside the graph."""
    target_stream: StreamNumber | None = None
    """For a copy between GPUs, if it has another number than the source's."""

    def objection(self, model: Buffers) -> str | None:
        if self.source == self.target:
            return "a buffer cannot be copied to itself"
        ends = (self.source, self.start), (self.target, self.at)
        inside = all(start + self.count <= model.sizes.get(name, 0) for name, start in ends)
        return None if inside else "it reaches past the end of a buffer"

    def accesses(self, model: Buffers) -> list[Access]:
        reader, writer = (model.stream_for(name, self.stream) for name in (self.source, self.target))
        reader, writer = (writer if reader == HOST else reader), (reader if writer == HOST else writer)
        recorded_on = None
        if self.target_stream is not None and reader.home != writer.home:
            recorded_on = writer = Stream(writer.home, self.target_stream)
        read, written = (f"[{start}:{start + self.count}]" for start in (self.start, self.at))
        return [
            Access(self.source, reader, False, read, recorded_on),
            Access(self.target, writer, True, written),
        ]

    def apply(self, model: Buffers) -> Change:
        if self._is_captured(model):
            model.captured |= {self.source, self.target}
            model.graphs.setdefault(self._graph_key, model.number)
        return Copied(self.source, self.start, self.target, self.at, self.count)

    def statement(self, model: Buffers) -> Iterator[str]:
        read, write = self.accesses(model)
        copy = (
            f"buffers[{self.target}]{write.part}.copy_(buffers[{self.source}]{read.part}, non_blocking=True)"
        )
        if not self._is_captured(model):
            yield from self._on_its_streams(model, copy)
            return
        graph = f"graphs[{model.graphs.get(self._graph_key, model.number + 1)}]"
        if self._graph_key not in model.graphs:
            yield f"torch.cuda.set_stream({_name(Stream(read.by.home, _SPARE_STREAM))})"
            yield f"{graph} = torch.cuda.CUDAGraph()"
            yield f'{graph}.capture_begin(capture_error_mode="relaxed")'
            yield from _delay(self.slow)
            yield copy
            yield f"{graph}.capture_end()"
        yield from self._on_its_streams(model, f"{graph}.replay()")

    def _is_captured(self, model: Buffers) -> bool:
        read, write = self.accesses(model)
        return self.graph and read.by == write.by != HOST

    @property
    def _graph_key(self) -> tuple[int, ...]:
        return self.source, self.target, self.start, self.at, self.count, self.slow


@dataclass(frozen=True, kw_only=True)
class Read(_OnAStream):
    """Copies a buffer to the host, where it is checked."""

    buffer: LiveBuffer

    def accesses(self, model: Buffers) -> list[Access]:
        return [Access(self.buffer, model.stream_for(self.buffer, self.stream), writes=False)]

    def apply(self, model: Buffers) -> Change:
        model.note_host_wait(model.stream_for(self.buffer, self.stream))
        return ReadBack(self.buffer)

    def statement(self, model: Buffers) -> Iterator[str]:
        line = f'readings[{model.number + 1}] = buffers[{self.buffer}].to("cpu", copy=True)'
        return self._on_its_streams(model, line)


@dataclass(frozen=True, kw_only=True)
class Grow(_OnAStream):
    """Resizes a buffer, which moves it to a larger block, and zeroes the new part."""

    buffer: LiveBuffer
    by: Size

    def objection(self, model: Buffers) -> str | None:
        return "a pinned buffer cannot be resized" if model.homes.get(self.buffer) == "pinned" else None

    def accesses(self, model: Buffers) -> list[Access]:
        return [Access(self.buffer, model.stream_for(self.buffer, self.stream), writes=True)]

    def apply(self, model: Buffers) -> Change:
        model.note_freed(self.buffer)
        model.sizes[self.buffer] += self.by
        model.made_on[self.buffer] = model.stream_for(self.buffer, self.stream)
        model.graphs = {copy: graph for copy, graph in model.graphs.items() if self.buffer not in copy[:2]}
        return Grown(self.buffer, self.by)

    def statement(self, model: Buffers) -> Iterator[str]:
        size = model.sizes[self.buffer] + self.by
        return self._on_its_streams(model, f"buffers[{self.buffer}].resize_({size})[-{self.by}:].zero_()")


@dataclass(frozen=True, kw_only=True)
class Free(TransferStep):
    """Frees a buffer, whatever work on it is still queued."""

    buffer: LiveBuffer

    def accesses(self, model: Buffers) -> list[Access]:
        """torch cannot know of a copy of pinned memory that a graph replays, so the host waits for that."""
        replayed = self.buffer in model.captured and model.homes[self.buffer] == "pinned"
        return [Access(self.buffer, HOST, writes=True)] if replayed else []

    def apply(self, model: Buffers) -> None:
        model.note_freed(self.buffer)
        del model.sizes[self.buffer]

    def statement(self, model: Buffers) -> Iterator[str]:
        yield f"del buffers[{self.buffer}]"


@dataclass(frozen=True, kw_only=True)
class RecordIdle(TransferStep):
    """Records several idle streams on a buffer."""

    buffer: LiveBuffer
    streams: Annotated[int, Between(1, 64)]
    priority: Literal[0, -1]

    def apply(self, model: Buffers) -> None:
        model.records_a_stream |= model.homes[self.buffer] != "pinned"

    def statement(self, model: Buffers) -> Iterator[str]:
        buffer = f"buffers[{self.buffer}]"
        if model.homes[self.buffer] == "pinned":
            yield "pass"
        else:
            yield f"for _ in range({self.streams}):"
            yield f"    {buffer}.record_stream(torch.cuda.Stream({buffer}.device, {self.priority}))"


@dataclass(frozen=True, kw_only=True)
class _OnTheMainThread(TransferStep):
    def objection(self, model: Buffers) -> str | None:
        return "only the main thread takes this step" if self.thread else None


@dataclass(frozen=True, kw_only=True)
class Pause(_OnTheMainThread):
    """Lets the queued work advance, by waiting for slow work on a stream of its own."""

    has_delays = ("late",)

    late: Delay = 0

    def apply(self, model: Buffers) -> None:
        model.current_gpu = "card"

    def statement(self, model: Buffers) -> Iterator[str]:
        yield f"torch.cuda.set_stream({(stream := _name(Stream('card', _SPARE_STREAM)))})"
        yield from _delay(self.late)
        yield f"{stream}.synchronize()"


@dataclass(frozen=True, kw_only=True)
class EmptyCache(_OnTheMainThread):
    """Returns unused cached memory to the driver."""

    def apply(self, model: Buffers) -> None:
        model.unmaps_in_use_from_other_gpu |= model.other_default_stream_is_busy()

    def statement(self, model: Buffers) -> Iterator[str]:
        yield "torch.cuda.empty_cache()"


def _name(stream: Stream) -> str:
    return f"{stream.home}_streams[{stream.number}]"


def _delay(units: int) -> Iterator[str]:
    if units:
        yield f"keep_busy({_BUSY_CYCLES * units})"
