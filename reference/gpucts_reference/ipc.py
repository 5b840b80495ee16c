"""A model of tensors shared between two processes: who holds which memory, and what each must read there.

Memory is int64 words. Word i starts as pattern·2³² + i, and every write adds an amount to a view, so the
contents follow from arithmetic on ranges, at any size.
"""

from dataclasses import dataclass, field
from math import lcm
from typing import Any

from gpucts_reference.allocator import LARGE_CHUNK, MIB, round_up

DRIVER_ARENA = 1024 * MIB
SAMPLE_STRIDE = 1 << 18
PER_WORD = {"int64": 1, "float64": 1, "bfloat16": 4, "uint8": 8}

Step = dict[str, Any]


def common_count(one: range, other: range) -> int:
    period, stop = lcm(one.step, other.step), min(one.stop, other.stop)
    start = max(one.start, other.start)
    return sum(
        len(range(first, stop, period))
        for first in range(start, start + period)
        if first in one and first in other
    )


@dataclass(eq=False)
class Memory:
    owner: int
    words: int
    pattern: int
    address: int = 0
    handle: str | None = None
    additions: list[tuple[range, int]] = field(default_factory=list)

    def word(self, index: int) -> int:
        return (
            (self.pattern << 32) + index + sum(amount for where, amount in self.additions if index in where)
        )

    def total(self, indices: range) -> int:
        start = len(indices) * (self.pattern << 32) + len(indices) * (indices[0] + indices[-1]) // 2
        return (
            start + sum(amount * common_count(where, indices) for where, amount in self.additions)
        ) % 2**64

    @property
    def span(self) -> tuple[int, int]:
        return self.address, self.address + 8 * self.words


@dataclass
class View:
    """`side` is the process that has it, or None while it is on its way."""

    memory: Memory
    indices: range
    side: int | None
    dtype: str = "int64"
    storage: int = 0

    @property
    def is_own(self) -> bool:
        return self.side == self.memory.owner


class Model:
    def __init__(self) -> None:
        self.views: dict[int, View] = {}
        self.number = 0

    def held(self, owner: int) -> set[Memory]:
        """A process must keep what it has sent for as long as the other may use it."""
        return {view.memory for view in self.views.values() if view.memory.owner == owner}

    def is_imported(self, memory: Memory) -> bool:
        return any(view.memory is memory and view.side == 1 - memory.owner for view in self.views.values())

    def is_possible(self, step: Step) -> bool:
        view = self.views.get(step.get("tensor", -1))
        match step["op"]:
            case "allocate":
                return view is None
            case "export" | "share":
                if view is None or not view.is_own or step["as"] in self.views:
                    return False
                # Only the first import of a storage waits for the sender's stream.
                unordered = step.get("late_write") and self.is_imported(view.memory)
                return step["start"] < len(view.indices) and not unordered
            case "receive":
                return view is not None and view.side is None
            case "add" | "drop":
                return view is not None and view.side is not None
            case "collect":
                return True
        raise ValueError(f"no such step: {step['op']!r}")

    def apply(self, step: Step) -> None:
        """A new memory's pattern, and the amount that a write adds, is the step's number, from 1."""
        if not self.is_possible(step):
            raise ValueError(f"step {self.number + 1} is not possible after those before it: {step}")
        self.number += 1
        if step["op"] == "collect":
            return
        if step["op"] == "allocate":
            memory = Memory(step["side"], step["words"], self.number)
            self.views[step["tensor"]] = View(memory, range(step["words"]), step["side"])
        view = self.views[step["tensor"]]
        if step["op"] == "add" or step.get("late_write"):
            view.memory.additions.append((view.indices, self.number))
        if step["op"] in ("export", "share"):
            indices = view.indices[step["start"] :: step["stride"]][: step["count"]]
            side = 1 - view.memory.owner if step["op"] == "share" else None
            self.views[step["as"]] = View(view.memory, indices, side, step["dtype"])
        elif step["op"] == "receive":
            view.side = 1 - view.memory.owner
        elif step["op"] == "drop":
            del self.views[step["tensor"]]


def possible_steps(steps: list[Step]) -> list[Step]:
    """What remains of a sequence from which some steps were taken out."""
    model, kept = Model(), []
    for step in steps:
        if model.is_possible(step):
            model.apply(step)
            kept.append(step)
    return kept


def right_reading(view: View) -> dict[str, Any]:
    memory, indices = view.memory, view.indices
    return {
        "item": memory.word(indices[0]),
        "copy": memory.word(indices[-1]),
        "samples": [memory.word(index) for index in indices[::SAMPLE_STRIDE]],
        "sum": memory.total(indices),
    }


def import_space(sizes: list[int]) -> int:
    """The most address space that imports of these sizes need: their chunks, and a driver's arena."""
    return sum(round_up(size, LARGE_CHUNK) + LARGE_CHUNK for size in sizes) + DRIVER_ARENA


def whole_card_space(sizes: list[int], capacity: int) -> int:
    """What they take if each reserves 9/8 of the card, as a segment that may grow does."""
    return import_space([capacity + capacity // 8] * len(sizes))
