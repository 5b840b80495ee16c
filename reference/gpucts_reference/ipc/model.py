"""A model of tensors shared between processes: who holds which memory, and what each must read there.

Memory consists of int64 words. Word i of what step n allocates starts as n·2³² + i, and each write adds its
step's number to a view. So the contents follow from arithmetic on ranges, at any size.
"""

from dataclasses import dataclass, field
from math import lcm
from typing import Literal

PROCESSES = 3
Dtype = Literal["int64", "float64", "bfloat16", "uint8", "float16", "int32", "complex64"]
ELEMENTS_PER_WORD: dict[Dtype, int] = {
    "int64": 1,
    "float64": 1,
    "bfloat16": 4,
    "uint8": 8,
    "float16": 4,
    "int32": 2,
    "complex64": 1,
}
Layout = Literal["rows", "columns", "expanded"]
"""Each word of a view is sent as a row, as a column, or as a row of both halves of a new first axis."""
Kind = Literal["plain", "frozen parameter", "parameter", "leaf"]


@dataclass(frozen=True)
class Options:
    """The ways in which all processes of a program may differ from the plainest one."""

    side_streams: bool = False
    receiving_streams: bool = False
    resizing_storages: bool = False
    dropping_threads: bool = False
    messaging_threads: bool = False
    high_descriptors: bool = False
    other_card: bool = False
    sends_empty_tensors: bool = True
    """Each message also holds an empty tensor. That is not up to the program, but to the torch under test."""


def common_count(one: range, other: range) -> int:
    """How many numbers are in both ranges."""
    period, stop = lcm(one.step, other.step), min(one.stop, other.stop)
    start = max(one.start, other.start)
    return sum(
        len(range(first, stop, period))
        for first in range(start, start + period)
        if first in one and first in other
    )


@dataclass(eq=False)
class Memory:
    """The memory of one storage."""

    owner: int
    words: int
    step: int
    """The number of the step that allocated it."""
    tail: int = 0
    """Bytes after the last word."""
    unwritten: bool = False
    """It only takes up room, and may only be dropped."""
    additions: list[tuple[range, int]] = field(default_factory=list)
    refcount_stuck: bool = False
    """A lost message or an ended reader never decremented its IPC refcount, so the owner may keep it."""
    orphaned: bool = False
    """The owner has ended. Readers may then only drop it."""

    @property
    def size(self) -> int:
        return 8 * self.words + self.tail

    def word(self, index: int) -> int:
        return (self.step << 32) + index + sum(amount for where, amount in self.additions if index in where)

    def total(self, indices: range) -> int:
        start = len(indices) * (self.step << 32) + len(indices) * (indices[0] + indices[-1]) // 2
        added = sum(amount * common_count(where, indices) for where, amount in self.additions)
        return (start + added) % 2**64


@dataclass(frozen=True)
class Packing:
    """The form in which a view is sent."""

    dtype: Dtype = "int64"
    kind: Kind = "plain"
    layout: Layout = "rows"
    small_tensors: int = 0
    """How many tensors with storages of their own are in the same message."""

    @property
    def is_parameter(self) -> bool:
        return self.kind in ("parameter", "frozen parameter")

    @property
    def requires_grad(self) -> bool:
        return self.kind in ("parameter", "leaf") and "float" in self.dtype


@dataclass
class View:
    """A tensor that a process holds, or a message that has not been received yet."""

    memory: Memory
    indices: range
    process: int | None
    """The one that holds it, or None for a message."""
    reader: int = 0
    """The process that a message is for."""
    packing: Packing = Packing()

    @property
    def is_own(self) -> bool:
        return self.process == self.memory.owner and not self.memory.orphaned

    @property
    def is_readable(self) -> bool:
        """CUDA promises nothing about memory whose owner has ended."""
        return not (self.memory.orphaned or self.memory.unwritten)


@dataclass
class Effects:
    """What a step has done. Tensors and messages are given by name, and processes by number."""

    allocated: int | None = None
    exported: int | None = None
    """The tensor of which the owner has sent a view."""
    new_message: int | None = None
    received: int | None = None
    added_to: int | None = None
    """The tensor, if writing to it was all that the step did."""
    write_queued_in: int | None = None
    """This process's write may not have finished when the step ends."""
    waiter: int | None = None
    """The process that must see that write all the same."""
    event: tuple[int, int] | None = None
    """The process that created the event which the step used, and the one that opened it."""
    drops_events: bool = False
    dropped_last_import_in: int | None = None
    """This process now has no tensor of that owner. Until then, its imports may have shared a mapping."""
    collected_in: frozenset[int] = frozenset()
    ended: int | None = None
    exit_status_from: int | None = None
    """This process, or a child of it, has exited normally."""
    ends_program: bool = False

    @property
    def can_be_observed(self) -> bool:
        """False if nobody waits for a queued write. It must then still be queued in the next step."""
        return self.write_queued_in is None or self.waiter is not None


class Model:
    def __init__(self, options: Options = Options()) -> None:
        self.options = options
        self.views: dict[int, View] = {}
        self.memories: list[Memory] = []
        self.running = [0]
        """The processes that take part so far. Each of the others joins when a step first needs it."""
        self.number = 0
        """Of the latest step, from 1."""
        self.checks_mappings = False
        """Whether the lines that drop a process's last import also ask the driver about its mapping."""

    @property
    def tensors(self) -> list[int]:
        return [name for name, view in self.views.items() if view.process is not None]

    @property
    def messages(self) -> list[int]:
        return [name for name, view in self.views.items() if view.process is None]

    def holder(self, tensor: int) -> int:
        process = self.views[tensor].process
        assert process is not None
        return process

    def readable_in(self, process: int) -> list[int]:
        return [name for name, view in self.views.items() if view.process == process and view.is_readable]

    def views_of(self, memory: Memory) -> dict[int, View]:
        return {name: view for name, view in self.views.items() if view.memory is memory}

    def must_keep(self, owner: int) -> set[Memory]:
        """A process must keep its memory for as long as any process may use it."""
        in_use = (view.memory for view in self.views.values())
        return {memory for memory in in_use if memory.owner == owner and not memory.orphaned}

    def may_keep(self, owner: int) -> set[Memory]:
        stuck = (memory for memory in self.memories if memory.refcount_stuck and not memory.orphaned)
        return self.must_keep(owner) | {memory for memory in stuck if memory.owner == owner}

    def join(self, process: int) -> None:
        if process not in self.running:
            self.running.append(process)

    def add_to(self, tensor: int) -> None:
        view = self.views[tensor]
        view.memory.additions.append((view.indices, self.number))

    def end(self, process: int) -> None:
        """What the process had sent can no longer be received. A new process may take its number."""
        self.running.remove(process)
        for memory in self.memories:
            memory.orphaned |= memory.owner == process
        for name, view in list(self.views.items()):
            if view.process == process or (view.process is None and view.memory.orphaned):
                view.memory.refcount_stuck |= view.process != view.memory.owner
                del self.views[name]
