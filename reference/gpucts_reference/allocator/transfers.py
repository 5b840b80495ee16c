"""The model of copies between buffers: where each buffer is, and which waits a correct program needs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

PERIOD = 251
"""Byte i of the buffer that step n makes is (n + i) mod PERIOD."""
_FOR_THE_HOST = {"wait_stream": "synchronize", "wait_event": "event_synchronize"}
"""The waits that only a stream can do, and what the host does in their place."""


class Stream(NamedTuple):
    home: str
    number: int


HOST = Stream("host", 0)


@dataclass(frozen=True)
class Access:
    buffer: int
    by: Stream
    writes: bool
    part: str = ""
    """As a slice."""
    recorded_on: Stream | None = None
    """A stream that will wait for this one, and is recorded in its place."""


class Wait(NamedTuple):
    waiter: Stream
    stream: Stream
    way: str


@dataclass(frozen=True)
class Filled:
    buffer: int
    size: int


@dataclass(frozen=True)
class Copied:
    source: int
    start: int
    target: int
    at: int
    count: int


@dataclass(frozen=True)
class Grown:
    buffer: int
    by: int


@dataclass(frozen=True)
class ReadBack:
    buffer: int


Change = Filled | Copied | Grown | ReadBack | None
"""What a step does to the contents."""


class Buffers:
    def __init__(self) -> None:
        self.number = 0
        """Of the latest step, from 1."""
        self.sizes: dict[int, int] = {}
        """Of the live buffers."""
        self.homes: dict[int, str] = {}
        """Of all that there have been, since a name is used once."""
        self.made_on: dict[int, Stream] = {}
        self.graphs: dict[tuple[int, ...], int] = {}
        """The step that captured each copy. A key is the source, the target and the copy's other numbers."""
        self.captured: set[int] = set()
        self.current_gpu = "card"
        """The main thread's."""
        self.records_a_stream = self.records_other_default_stream = self.unmaps_in_use_from_other_gpu = False
        self._uses: defaultdict[int, list[tuple[Stream, int, bool]]] = defaultdict(list)
        """By buffer: the stream, the step, and whether it wrote."""
        self._awaited = Counter[tuple[Stream, Stream]]()
        """By waiter and stream: the work of all steps before this one is done."""
        self._last_use_of_freed: dict[Stream, int] = {}
        """By stream: the last step in which it used a buffer of its own that is now freed."""

    def stream_for(self, buffer: int, number: int) -> Stream:
        return HOST if self.homes[buffer] == "pinned" else Stream(self.homes[buffer], number)

    def waits_for(self, accesses: list[Access], way: str) -> list[list[Wait]]:
        """For each of a step's accesses, the waits that must come before it."""
        waits, done = [], set[tuple[Stream, Stream]]()
        for access in accesses:
            waits.append(own := list[Wait]())
            for stream, number, wrote in self._uses[access.buffer]:
                pairs = (access.by, stream), (HOST, stream)
                pending = not any(pair in done or number < self._awaited[pair] for pair in pairs)
                if pending and stream != access.by and (wrote or access.writes):
                    own.append(
                        Wait(access.by, stream, _FOR_THE_HOST.get(way, way) if access.by == HOST else way)
                    )
                    done.add(_settled_by(own[-1]))
        return waits

    def stream_to_record(self, access: Access) -> Stream | None:
        """torch follows pinned memory by itself."""
        if access.by == HOST or self.made_on.get(access.buffer, access.by) in (access.by, HOST):
            return None
        return access.recorded_on or access.by

    def note(self, accesses: list[Access], way: str) -> None:
        for wait in (wait for waits in self.waits_for(accesses, way) for wait in waits):
            self._awaited[_settled_by(wait)] = self.number
        for access in accesses:
            if access.by != HOST:
                self._uses[access.buffer].append((access.by, self.number, access.writes))
            if self.stream_to_record(access):
                self.records_a_stream = True
                if (
                    access.recorded_on
                    and access.recorded_on.number == self.made_on[access.buffer].number == 0
                ):
                    self.records_other_default_stream = True

    def note_host_wait(self, stream: Stream) -> None:
        """For all of its work, that of the present step too."""
        self._awaited[HOST, stream] = self.number + 1

    def note_freed(self, buffer: int) -> None:
        for stream, number, _ in self._uses[buffer]:
            if stream == self.made_on[buffer]:
                self._last_use_of_freed[stream] = max(number, self._last_use_of_freed.get(stream, 0))

    def other_gpu(self) -> str:
        return "peer" if self.current_gpu == "card" else "card"

    def other_default_stream_is_busy(self) -> bool:
        """Whether that of the GPU which is not current may still be using freed memory."""
        other = Stream(self.other_gpu(), 0)
        return self._last_use_of_freed.get(other, -1) >= self._awaited[HOST, other]


def _settled_by(wait: Wait) -> tuple[Stream, Stream]:
    return wait.waiter if wait.way in _FOR_THE_HOST else HOST, wait.stream
