"""Generated and fixed sequences of two processes that share tensors."""

from collections.abc import Callable
from typing import Any

from gpucts_cases.allocator.plans import Moves, StepPlanner, sizes
from gpucts_reference.allocator import MIB
from gpucts_reference.ipc import PER_WORD, Model, Step, View

words = sizes.map(lambda size: -(-size // 8))
_VIEWS = 10
_ALLOCATIONS = 40  # so that a sequence can share the card


def allocate(tensor: int, side: int, words: int) -> Step:
    return {"op": "allocate", "tensor": tensor, "side": side, "words": words}


def send(op: str, tensor: int, name: int, start: int = 0, count: int = 1, **fields: Any) -> Step:
    """`count` words from `start`, or as many as there are. A share is an export that is received at once."""
    view = {"start": start, "count": count, "stride": 1, "dtype": "int64"}
    return {"op": op, "tensor": tensor, "as": name} | view | fields


def on(tensor: int, op: str) -> Step:
    return {"op": op, "tensor": tensor}


def collect(side: int) -> Step:
    return {"op": "collect", "side": side}


class Sharing(StepPlanner):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()
        self.allocations = 0

    def take(self, step: Step) -> None:
        self.model.apply(step)
        self.steps.append(step)

    def names(self, wanted: Callable[[View], bool]) -> list[int]:
        return sorted(name for name, view in self.model.views.items() if wanted(view))

    def vacancy(self) -> int:
        return min(set(range(_VIEWS + 2)) - self.model.views.keys())

    def moves(self) -> Moves:
        moves: Moves = []
        if len(self.model.views) < _VIEWS:
            moves += [self.send] * 4 * bool(self.names(lambda view: view.is_own))
            moves += [self.allocate] * 3 * (self.allocations < _ALLOCATIONS)
        if self.names(lambda view: view.side is not None):
            moves += [*[self.drop] * 5, *[self.add] * 3]
        moves += [self.receive] * 2 * bool(self.names(lambda view: view.side is None))
        return [*moves, lambda: self.take(collect(self.pick([0, 1])))]

    def allocate(self) -> None:
        self.allocations += 1
        self.take(allocate(self.vacancy(), self.pick([0, 1]), self.draw(words)))

    def send(self) -> None:
        view = self.model.views[name := self.pick(self.names(lambda view: view.is_own))]
        fields: Step = {"stride": self.pick([1, 1, 2, 3, 64]), "dtype": self.pick(PER_WORD)}
        op, start, count = self.pick(["share", "share", "export"]), 0, len(view.indices)
        if self.pick([False, True]):
            start, count = self.draw(words) % count, self.draw(words)
        if op == "share" and not self.model.is_imported(view.memory) and self.pick([False, False, True]):
            fields["late_write"] = True
        self.take(send(op, name, self.vacancy(), start, count, **fields))

    def receive(self) -> None:
        self.take(on(self.pick(self.names(lambda view: view.side is None)), "receive"))

    def add(self) -> None:
        self.take(on(self.pick(self.names(lambda view: view.side is not None)), "add"))

    def drop(self) -> None:
        name = self.pick(self.names(lambda view: view.side is not None))
        owner = self.model.views[name].memory.owner
        self.take(on(name, "drop"))
        if self.pick([False, False, True]):
            self.take(collect(owner))


def _tour(owner: int) -> list[Step]:
    """Every named regime, in one direction. It ends with nothing held."""
    large = 45 * MIB // 8
    return [
        *(allocate(0, owner, 100), allocate(1, owner, large), send("share", 1, 2, count=large)),
        *(on(1, "add"), on(2, "add"), send("share", 1, 3, 3 * MIB, 5000, stride=3, dtype="bfloat16")),
        *(on(3, "add"), allocate(4, owner, large), send("share", 4, 5, count=large, late_write=True)),
        *(send("export", 0, 6, 7, 50, dtype="uint8"), on(0, "drop"), on(1, "drop"), collect(owner)),
        *(allocate(0, owner, 100), allocate(1, owner, large), on(6, "receive"), on(2, "drop"), on(3, "drop")),
        *(collect(owner), allocate(2, owner, large), send("share", 2, 3, count=large), on(3, "add")),
        send("share", 0, 7, count=100),  # a storage that starts inside its chunk
        *(on(name, "drop") for name in range(8)),
        collect(owner),
    ]


TOUR = _tour(0) + _tour(1)

_HUGE = 2**29 + 3  # words: over 4 GiB
BEYOND_32_BITS = [
    *(allocate(0, 0, 3 * MIB), allocate(1, 0, _HUGE), send("share", 1, 2, count=_HUGE), on(2, "add")),
    *(
        send("share", 1, 3, _HUGE - 1000, 1000, dtype="uint8"),
        on(3, "add"),
        on(1, "add"),
        on(1, "drop"),
        collect(0),
    ),
]
