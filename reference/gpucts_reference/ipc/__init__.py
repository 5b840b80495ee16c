"""A model of tensors shared between processes: who holds which memory, and what each must read there.

Memory is int64 words. Word i starts as pattern·2³² + i, and every write adds an amount to a view, so the
contents follow from arithmetic on ranges, at any size.
"""

from dataclasses import dataclass, field, replace
from math import lcm
from typing import Any

from gpucts_reference.allocator import LARGE_CHUNK, MIB, round_up

SIDES = 3
DRIVER_ARENA = 1024 * MIB
SAMPLE_STRIDE = 1 << 18
PER_WORD = {"int64": 1, "float64": 1, "bfloat16": 4, "uint8": 8, "float16": 4, "int32": 2, "complex64": 1}
LAYOUTS = ("rows", "columns", "expanded")
"""Each word of a view is a row, or a column, or a row of both halves of a new first axis."""
KINDS = {
    "plain": ("Tensor", False),
    "frozen parameter": ("Parameter", False),
    "parameter": ("Parameter", True),
    "leaf": ("Tensor", True),
}
"""The class of a sent tensor, and whether it requires a gradient, as only one of floats can."""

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
    unaccounted: bool = False
    """A message or a reader went without a word, so the owner may keep the memory for good."""
    orphaned: bool = False
    """The owner is gone. Readers may then only drop it."""
    untouched: bool = False
    """It only takes up room, and may only be dropped."""
    tail: int = 0
    """Bytes of its storage after the last word."""

    @property
    def size(self) -> int:
        return 8 * self.words + self.tail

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
        return self.address, self.address + self.size


@dataclass
class View:
    """`side` is the process that has it, or None while it is on its way."""

    memory: Memory
    indices: range
    side: int | None
    dtype: str = "int64"
    storage: int = 0
    message: int = 0
    """The number of the step that sent it."""
    reader: int = 0
    """The process that it is on its way to."""
    sent_as: Step = field(default_factory=dict)

    @property
    def is_own(self) -> bool:
        return self.side == self.memory.owner and not self.memory.orphaned


class Model:
    def __init__(self) -> None:
        self.views: dict[int, View] = {}
        self.memories: list[Memory] = []
        self.number = 0

    def held(self, owner: int) -> set[Memory]:
        """A process must keep what it has sent for as long as another may use it."""
        return {v.memory for v in self.views.values() if v.memory.owner == owner and not v.memory.orphaned}

    def may_keep(self, owner: int) -> set[Memory]:
        lost = {
            each for each in self.memories if each.owner == owner and each.unaccounted and not each.orphaned
        }
        return self.held(owner) | lost

    def is_imported(self, memory: Memory, side: int) -> bool:
        return any(view.memory is memory and view.side == side for view in self.views.values())

    def is_possible(self, step: Step) -> bool:
        view = self.views.get(step.get("tensor", -1))
        held = view is not None and view.side is not None
        if view and view.memory.untouched:
            return step["op"] == "drop" and not step.get("late_write")
        match step["op"]:
            case "allocate":
                return view is None
            case "export" | "share":
                if view is None or not view.is_own or step["as"] in self.views:
                    return False
                return bool(step["start"] < len(view.indices) and reader_of(step, view) != view.side)
            case "forward":
                return (
                    view is not None
                    and not held
                    and step["as"] not in self.views
                    and step["to"] != view.memory.owner
                )
            case "receive" | "discard":
                return view is not None and not held
            case "add":
                return (
                    view is not None and held and not view.memory.orphaned and step.get("signal") != view.side
                )
            case "drop":
                return view is not None and held and not (step.get("late_write") and view.memory.orphaned)
            case "collect" | "fork" | "exit" | "kill":
                return True
        raise ValueError(f"no such step: {step['op']!r}")

    def apply(self, step: Step) -> None:
        """A new memory's pattern, and the amount that a write adds, is the step's number, from 1."""
        if not self.is_possible(step):
            raise ValueError(f"step {self.number + 1} is not possible after those before it: {step}")
        self.number += 1
        if step["op"] in ("exit", "kill"):
            self._end(step["side"])
        if step["op"] == "allocate":
            margin = step.get("margin", 0)  # words of its storage that come before the tensor
            self.memories.append(memory := Memory(step["side"], margin + step["words"], self.number))
            memory.untouched, memory.tail = step.get("untouched", False), step.get("tail", 0)
            self.views[step["tensor"]] = View(memory, range(margin, memory.words), step["side"])
        if "tensor" not in step:
            return
        view = self.views[step["tensor"]]
        if step["op"] == "add" or step.get("late_write"):
            view.memory.additions.append((view.indices, self.number))
        if step["op"] in ("export", "share"):
            indices, reader = (
                view.indices[step["start"] :: step["stride"]][: step["count"]],
                reader_of(step, view),
            )
            side = reader if step["op"] == "share" else None
            self.views[step["as"]] = View(
                view.memory, indices, side, step["dtype"], 0, self.number, reader, step
            )
        elif step["op"] == "forward":
            self.views[step["as"]] = replace(view, reader=step["to"])
        elif step["op"] == "receive":
            view.side = view.reader
        elif step["op"] in ("drop", "discard"):
            del self.views[step["tensor"]]
            view.memory.unaccounted |= step["op"] == "discard"

    def _end(self, side: int) -> None:
        """What the process had sent can no longer be received. A new process takes its number."""
        for memory in self.memories:
            memory.orphaned |= memory.owner == side
        for name, view in list(self.views.items()):
            if view.side == side or (view.side is None and view.memory.orphaned):
                view.memory.unaccounted |= view.side != view.memory.owner
                del self.views[name]


def reader_of(step: Step, view: View) -> int:
    return int(step.get("to", view.memory.owner == 0))


def possible_steps(steps: list[Step]) -> list[Step]:
    """What remains of a sequence from which some steps were taken out."""
    model, kept = Model(), []
    for step in steps:
        if model.is_possible(step):
            model.apply(step)
            kept.append(step)
    return kept


def right_arrival(view: View) -> dict[str, Any]:
    """An empty tensor of the same type travels along. An axis of size 1 may have any stride."""
    per_word, (name, trained) = PER_WORD[view.dtype], KINDS[view.sent_as.get("kind", "plain")]
    rows = [(len(view.indices), view.indices.step * per_word), (per_word, 1)]
    axes = {"rows": rows, "columns": rows[::-1], "expanded": [(2, 0), *rows]}[
        view.sent_as.get("layout", "rows")
    ]
    return {
        "dtype": view.dtype,
        "shape": [size for size, _ in axes],
        "strides": [stride for size, stride in axes if size > 1],
        "offset": view.indices.start * per_word,
        "class": name,
        "requires_grad": trained and "float" in view.dtype,
        "empty companion": [view.dtype, [0, per_word], True],
        "company": [*range(view.sent_as.get("company", 0))],
        "on its card": True,
        "storage bytes": view.memory.size,
        "can be sent on": False,
        "card and stream as before": True,
    }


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
