"""Plans copies between the GPU, its peer and pinned memory, many of them behind slow work."""

from collections.abc import Collection
from dataclasses import replace
from itertools import permutations
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.steps.transfers import (
    HOMES,
    WAYS,
    Copy,
    EmptyCache,
    Free,
    Grow,
    Home,
    New,
    Pause,
    Read,
    RecordIdle,
    TransferStep,
)
from gpucts_cases.kits.steps.planner import Moves, StepPlanner
from gpucts_cases.kits.steps.step import to_data
from gpucts_reference.allocator import LARGE_CHUNK, MIB
from gpucts_reference.allocator.transfers import Buffers

_MOST_BUFFERS = 6


class Transfers(StepPlanner[TransferStep]):
    peer_share = 0.5

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str]) -> None:
        super().__init__(seed, settings)
        peer = "peer access" not in lacking and self.chance(self.peer_share)
        self.homes: list[Home] = ["card", "card", *(home for home in HOMES if home != "peer" or peer)]
        self.risky = self.chance(0.25)
        """It may trigger the two known defects of default streams, which keep it from running."""
        self.threads, self.model = self.pick([1, 3]), Buffers()
        self.new(home="card")

    def plan(self, length: int) -> Call:
        super().plan(length)
        for name in self.model.sizes:
            self.read_back(name)
        return self.call()

    def moves(self) -> Moves:
        return [
            self.chain,
            self.chain,
            self.use_and_free,
            self.repeat,
            self.grow,
            self.read,
            self.empty_cache,
        ]

    def take(self, step: TransferStep) -> None:
        self.steps.append(step)
        step.take(self.model)

    def take_on_a_stream(self, kind: type[New | Copy | Read | Grow], **fields: Any) -> None:
        """Draws the stream, the thread and the way to wait, unless they are given."""
        wait = self.pick(WAYS if self.chance(0.4) else WAYS[:2])  # a wait on the host ends the queued work
        if kind is Copy and "peer" in self.homes and self.chance(0.7):
            fields["target_stream"] = self.pick([1, 2, 0] if self.risky else [1, 2])
        drawn: dict[str, Any] = {"stream": self.pick(range(3)), "wait": wait, "thread": self.thread()}
        self.take(kind(**drawn | fields))

    def thread(self) -> int:
        return self.random.randrange(self.threads)

    def size(self) -> int:
        return self.random.randint(1, self.pick([64, 2**12, 2**17, 3 * MIB]))

    def some_buffer(self) -> int:
        return self.pick(self.model.sizes)

    def new(self, **like: Any) -> int:
        name = len(self.steps)
        self.take_on_a_stream(New, buffer=name, **{"home": self.pick(self.homes), "size": self.size()} | like)
        return name

    def free(self, name: int) -> None:
        self.take(Free(buffer=name, thread=self.thread()))

    def read_back(self, name: int, **fields: Any) -> None:
        self.take_on_a_stream(Read, buffer=name, **fields)

    def copy(self, source: int, **fields: Any) -> int:
        """To a buffer of its own, or now and then over what another stream may be reading."""
        others = self.model.sizes.keys() - {source}
        target = self.pick(others) if others and self.chance(0.3) else self.new(size=self.model.sizes[source])
        sizes = [self.model.sizes[name] for name in (source, target)]
        count = min(sizes) - self.random.randrange(min(sizes)) // self.pick([1, 8, min(sizes)])
        start, at = (self.random.randint(0, size - count) for size in sizes)
        ends = {"source": source, "start": start, "target": target, "at": at, "count": count}
        self.take_on_a_stream(Copy, **ends, graph=self.chance(0.3), **fields)
        return target

    def thin_out(self) -> None:
        while len(self.model.sizes) > _MOST_BUFFERS:
            self.free(self.some_buffer())

    # Moves

    def chain(self) -> None:
        """Each copy takes what the last has not written yet."""
        name, stream = self.some_buffer() if self.chance(0.5) else self.new(), self.pick(range(3))
        for link in range(self.pick([2, 3])):
            stream = self.pick([stream, *range(3)])
            name = self.copy(name, late=int(not link or self.chance(0.3)), stream=stream)
        self.read_back(name)
        self.thin_out()

    def use_and_free(self) -> None:
        """Streams have yet to read a buffer when the request comes that it would serve best."""
        name, made, streams = self.new(), self.steps[-1], self.random.sample(range(3), self.pick([1, 2, 3]))
        assert isinstance(made, New)
        slow = self.pick(streams)
        targets = [self.copy(name, late=int(stream == slow), stream=stream) for stream in streams]
        self.free(name)
        if self.chance(0.2):
            self.empty_cache()
        self.new(home=made.home, size=made.size, stream=made.stream)
        for target in targets:
            self.read_back(target)
        self.thin_out()

    def repeat(self) -> None:
        """An earlier copy, or its graph, runs on another stream, after a slow change of its source."""
        if copies := [step for step in self.steps if isinstance(step, Copy) and step.can_run(self.model)]:
            step = self.pick([each for each in copies if each.graph] or copies)
            source = self.new(size=step.count)
            if self.chance(0.5):  # it is then still queued the second time
                self.take(replace(step, late=1))
            self.take_on_a_stream(
                Copy, source=source, count=step.count, target=step.source, at=step.start, late=1
            )
            self.take(replace(step, stream=self.pick(range(3)), late=0))
            self.read_back(step.target)
            self.thin_out()

    def grow(self) -> None:
        """A buffer moves to a larger block while a write to it is queued."""
        name = self.copy(self.some_buffer(), late=1)
        if self.model.homes[name] != "pinned":
            self.take_on_a_stream(Grow, buffer=name, by=self.size())
        self.read_back(name)
        self.thin_out()

    def empty_cache(self) -> None:
        """First waits for the other GPU, since torch is known to unmap memory that is in use there."""
        while not self.risky and self.model.other_default_stream_is_busy():
            self.read_back(name := self.new(home=self.model.other_gpu(), size=8, stream=0), stream=0)
            self.free(name)
        self.take(EmptyCache())

    def read(self) -> None:
        self.read_back(self.some_buffer())


class BetweenGpus(Transfers):
    peer_share = 1.0

    def plan(self, length: int) -> Call:
        """A copy each way comes first, so that each GPU is let into the other's memory."""
        for source, target in permutations([self.new(home=home, size=8) for home in ("card", "peer")]):
            self.take_on_a_stream(Copy, source=source, target=target, count=8)
        return super().plan(length)


class Reuse(Transfers):
    """Memory changes hands while the work of its last owner is queued, or after its chunks have changed."""

    peer_share = 0.8

    def moves(self) -> Moves:
        return [self.backlog, self.backlog, self.release_under_work, self.refill]

    def copy_a_word(self, source: int, target: int, slot: int, **fields: Any) -> None:
        ends = {
            "source": source,
            "start": self.random.randrange(self.model.sizes[source] - 8),
            "target": target,
        }
        self.take_on_a_stream(Copy, **ends, at=8 * slot, count=8, wait="wait_stream", **fields)

    def backlog(self, depth: int = 0) -> None:
        """A stream has yet to read several freed buffers, and requests keep coming while it catches up."""
        deep, depth = depth > 0, depth or self.pick([1, 2, 3])
        maker, reader = self.random.sample(range(3), 2)
        like: dict[str, Any] = {"home": "card" if deep else self.pick(self.homes), "stream": maker}
        like["size"] = 512 if deep else 16 + self.size()
        home = self.pick(dict.fromkeys(home for home in self.homes if home != "pinned"))
        target = self.new(home=home, size=8 * depth, stream=reader)
        sources, graph = [self.new(**like) for _ in range(depth)], not deep and self.chance(0.4)
        for slot, source in enumerate(sources):
            if not deep and self.chance(0.5):
                self.take(
                    RecordIdle(buffer=source, streams=self.pick([3, 32]), priority=-1 if reader != 2 else 0)
                )
            delay = (0 if slot else depth // 8) if deep else 2
            self.copy_a_word(
                source, target, slot, stream=reader, graph=graph, **{"slow" if graph else "late": delay}
            )
            self.free(source)
        burst = 1 if deep else self.pick([1, depth])  # enough to take any that is free too early
        for _ in range(depth):
            for _ in range(burst):
                self.new(**like)
            if not deep:
                self.take(Pause(late=2))
        self.new(**like)
        self.read_back(target)
        self.thin_out()

    def release_under_work(self) -> None:
        """A segment goes back to the driver while it is being read, and another stream asks for as much."""
        first, second = self.pick([(0, 1), (0, 2), self.random.sample(range(3), 2)])
        size, target = self.random.randint(10 * MIB, 12 * MIB), self.new(home="card", size=8, stream=first)
        self.empty_cache()
        self.copy_a_word(
            source := self.new(home="card", size=size, stream=first), target, 0, stream=first, late=3
        )
        self.free(source)
        self.empty_cache()
        successor = self.new(home="card", size=size, stream=second)
        self.read_back(target)
        self.free(successor)

    def refill(self) -> None:
        """A copy crosses from a new chunk into an older one, which a neighbour has kept mapped."""
        stream, size = self.pick(range(3)), LARGE_CHUNK + MIB + self.size()
        self.empty_cache()
        first, neighbour = (self.new(home="card", stream=stream, size=each) for each in (size, 2 * MIB))
        self.free(first)
        self.empty_cache()
        self.read_back(second := self.new(home="card", stream=stream, size=size), stream=stream)
        self.free(second)
        self.free(neighbour)


def deep_backlog(settings: dict[str, Any], depth: int, seed: int) -> Call:
    (planner := Reuse(seed, settings, ["peer access"])).backlog(depth)
    return planner.plan(0)


def freed_under_a_read(settings: dict[str, Any], reader: int, asker: int) -> Call:
    """A block of stream 1 is freed while stream `reader` has yet to read it, and `asker` wants as much."""
    steps = [
        New(buffer=0, size=MIB, stream=1),
        New(buffer=1, size=MIB, stream=1),
        Copy(source=0, target=1, count=MIB, stream=reader, late=100),
        Free(buffer=0),
        New(buffer=2, size=MIB, stream=asker),
        Read(buffer=1, stream=reader),
    ]
    return {"settings": settings, "steps": to_data(steps)}


def on_one_stream(call: Call) -> Call:
    steps = [step for step in TransferStep.parse(call["steps"]) if not isinstance(step, RecordIdle)]
    moved = [
        replace(step, stream=1) if isinstance(step, New | Copy | Read | Grow) else step for step in steps
    ]
    return call | {"steps": to_data(moved)}
