"""Generated and fixed sequences of processes that share tensors."""

from collections.abc import Callable, Collection
from typing import Any

from gpucts.host import Call
from gpucts_cases.ipc.calls import HABITS, REPEATABLE, WAITS
from gpucts_cases.kits.segments import any_size, sizes
from gpucts_cases.kits.sequences import Moves, StepPlanner
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS
from gpucts_reference.allocator import MIB
from gpucts_reference.ipc import KINDS, LAYOUTS, PER_WORD, SIDES, Model, Step, View

words = sizes.map(lambda size: -(-size // 8))
_VIEWS = 10
_MOST_WORDS = 100 * MIB  # so that a sequence can share the card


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
    """Two processes. A late write to what the reader holds already is left to Group."""

    sides = 2

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str] = ()) -> None:
        super().__init__(seed, settings)
        self.model = Model()
        unfit = {"other_card", "high_descriptors", *["pooling"] * ("pools" in lacking)}
        self.habits = {habit: True for habit in HABITS if habit not in unfit and self.chance(0.5)}

    def plan(self, length: int) -> Call:
        return super().plan(length) | self.habits

    def take(self, step: Step) -> None:
        if self.model.is_possible(step):
            self.model.apply(step)
            self.steps.append(step)

    def names(self, wanted: Callable[[View], bool]) -> list[int]:
        return sorted(name for name, view in self.model.views.items() if wanted(view))

    def vacancy(self) -> int:
        return min(set(range(len(self.model.views) + 1)) - self.model.views.keys())

    def words(self) -> int:
        return -(-any_size(self.random, 45 * MIB) // 8)

    def moves(self) -> Moves:
        moves: Moves = [lambda: self.collect(self.pick(range(self.sides)))]
        has_room, letters = len(self.model.views) < _VIEWS, self.names(lambda view: view.side is None)
        moves += [self.send] * 6 * bool(has_room and self.names(lambda view: view.is_own))
        spent = sum(memory.words for memory in self.model.memories)
        moves += [self.allocate] * 3 * (has_room and spent < _MOST_WORDS)
        moves += [*[self.drop] * 5, *[self.add] * 3] * bool(self.names(lambda view: view.side is not None))
        return moves + [lambda: self.take(on(self.pick(letters), "receive"))] * 2 * bool(letters)

    def allocate(self) -> None:
        step = allocate(self.vacancy(), self.pick(range(self.sides)), self.words())
        self.take(step | {"tail": self.pick([*[0] * 7, *range(1, 8)])})

    def send(self) -> None:
        view = self.model.views[name := self.pick(self.names(lambda view: view.is_own))]
        fields: Step = {"stride": self.pick([1, 1, 2, 3, 64]), "dtype": self.pick(PER_WORD)}
        fields |= {"kind": self.pick(KINDS), "layout": self.pick(LAYOUTS), "empty_view": self.chance(0.2)}
        op, start, count = self.pick(["share", "share", "export"]), 0, len(view.indices)
        if self.chance(0.5):
            start, count = self.words() % count, self.words()
        fields |= self.delivery(op, view)
        if op == "share" and not fields.get("late_write") and self.chance(0.3):  # it would wait for the write
            fields["company"] = self.pick([1, 2, 5])
        self.take(send(op, name, self.vacancy(), start, count, **fields))

    def delivery(self, op: str, view: View) -> Step:
        first = not self.model.is_imported(view.memory, 1 - view.memory.owner)
        return self.lateness(op) if first else {}

    def lateness(self, op: str) -> Step:
        late = op == "share" and self.chance(0.3)
        return {"late_write": True, "elsewhere": self.chance(0.5)} if late else {}

    def add(self) -> None:
        self.take(on(self.pick(self.names(lambda view: view.side is not None)), "add"))

    def drop(self) -> None:
        name = self.pick(self.names(lambda view: view.side is not None))
        owner = self.model.views[name].memory.owner
        self.take(on(name, "drop"))
        if self.chance(0.3):
            self.collect(owner)

    def collect(self, side: int) -> None:
        self.take(collect(side) | ({"short": True} if len(self.steps) % 2 else {}))


class Repeatable(Sharing):
    """For rounds that must leave nothing behind. Nothing is written, so tensors may be large."""

    def plan(self, length: int) -> Call:
        """Smoke has one plan, so each imports a large storage, and another that its reader has let go of."""
        for name in 0, 2:
            self.allocate()
            self.take(send("share", name, name + 1))
        self.let_go_and_resend(self.model.views[3])
        return super().plan(length) | {"dropping_threads": True, "rounds": LEAST_ROUNDS}

    def take(self, step: Step) -> None:
        if step["op"] in REPEATABLE:
            super().take(step)

    def words(self) -> int:
        return super().words() if len(self.model.memories) % 3 else self.random.randint(25 * MIB, 50 * MIB)

    def lateness(self, op: str) -> Step:
        return {"elsewhere": self.chance(0.3)} if op == "share" else {}

    def drop(self) -> None:
        """Often a reader lets go of a storage altogether, and is then sent it again."""
        view = self.model.views[self.pick(self.names(lambda view: view.side is not None))]
        if view.is_own or self.chance(0.4):
            super().drop()
        else:
            self.let_go_and_resend(view)

    def let_go_and_resend(self, view: View) -> None:
        for name in self.names(lambda other: other.memory is view.memory and other.side == view.side):
            self.take(on(name, "drop"))
        for name in self.names(lambda other: other.memory is view.memory and other.is_own):
            self.take(send("share", name, self.vacancy()))


class Group(Sharing):
    """Three processes, with events between them. Messages get lost or doubled, and processes end."""

    sides = SIDES

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str] = ()) -> None:
        super().__init__(seed, settings, lacking)
        self.hub = self.pick(range(SIDES))
        self.doubles = self.chance(0.2)  # which a known defect keeps from running
        self.feedings = 0
        self.endings = ["kill"] if "orderly exits" in lacking else ["exit", "kill"]

    def words(self) -> int:
        """Mostly few, so that sequences can be long."""
        return super().words() if self.chance(0.2) else self.random.randint(1, 2**14)

    def moves(self) -> Moves:
        moves, letters = super().moves(), self.names(lambda view: view.side is None)
        moves += [lambda: self.take(on(self.pick(letters), "discard"))] * bool(letters and self.chance(0.3))
        moves += [self.forward] * 3 * bool(letters and self.doubles and len(self.model.views) < _VIEWS)
        moves += [self.send, self.send, *[self.send_again] * 3] * (self.send in moves)
        endings = sum(step["op"] in ("exit", "kill") for step in self.steps)  # each costs a context
        moves += [lambda: self.take({"op": "fork", "side": self.pick(range(SIDES))})] * self.chance(0.1)
        moves += [self.feed_in_turn] * (self.feedings <= len(self.steps) // 150)
        return moves + [self.end] * bool(endings < min(2, len(self.steps) // 70) and self.imports())

    def imports(self) -> list[int]:
        return self.names(lambda view: view.side not in (None, view.memory.owner))

    def other_side(self, side: int) -> int:
        """Mostly the same one, which so comes to hold tensors of both the others."""
        return self.pick(other for other in (*range(SIDES), self.hub, self.hub) if other != side)

    def delivery(self, op: str, view: View) -> Step:
        return {"to": self.other_side(view.memory.owner), **self.lateness(op)}

    def send_again(self) -> None:
        """To a reader that holds the storage, as weights are sent after each update."""
        views = self.model.views
        pairs = [
            (name, views[held].side)
            for name in self.names(lambda view: view.is_own)
            for held in self.imports()
            if views[held].memory is views[name].memory
        ]
        for name, reader in self.random.sample(pairs, min(len(pairs), 1)):
            self.take(send("share", name, (new := self.vacancy()), to=reader))
            if self.chance(0.7):
                self.take(on(new, "drop"))

    def feed_in_turn(self) -> None:
        """As actors feed a learner, new and repeated messages of two owners alternate. Then all let go."""
        self.feedings += 1
        owners, names = [side for side in range(SIDES) if side != self.hub], []
        for owner in owners:
            names.append(self.vacancy())
            self.take(allocate(names[-1], owner, self.words()))
        for name in names * 2:
            names.append(self.vacancy())
            self.take(send("share", name, names[-1], to=self.hub))
        for name in self.random.sample(names, len(names)):
            self.take(on(name, "drop"))
        for owner in owners:
            self.collect(owner)

    def forward(self) -> None:
        owner = self.model.views[name := self.pick(self.names(lambda view: view.side is None))].memory.owner
        self.take({"op": "forward", "tensor": name, "as": self.vacancy(), "to": self.other_side(owner)})

    def add(self) -> None:
        view = self.model.views[name := self.pick(self.names(lambda view: view.side is not None))]
        waiting = self.pick(other.side for other in self.model.views.values() if other.memory is view.memory)
        signal = {} if waiting in (None, view.side) else {"signal": waiting, "wait": self.pick(WAITS)}
        manner = {way: True for way in ("borrowed", "new_events") if signal and self.chance(0.4)}
        self.take(on(name, "add") | signal | manner)

    def drop(self) -> None:
        """Often the last reader lets go with a write queued, and the owner at once asks for as much."""
        view = self.model.views[name := self.pick(self.names(lambda view: view.side is not None))]
        if view.is_own or view.memory.orphaned or self.chance(0.5):
            super().drop()
            return
        for other in self.names(lambda other: other.memory is view.memory and other is not view):
            self.take(on(other, "drop"))
        self.take(on(name, "drop") | {"late_write": True})
        self.take(allocate(self.vacancy(), view.memory.owner, view.memory.words))

    def end(self) -> None:
        """Mostly one whose tensors others hold. Often they then let go of them all."""
        owners = [self.model.views[name].memory.owner for name in self.imports()] * 4
        self.take({"op": self.pick(self.endings), "side": self.pick([*range(SIDES), *owners])})
        for name in self.names(lambda view: view.memory.orphaned) if self.chance(0.7) else ():
            self.take(on(name, "drop"))


def _tour(owner: int) -> list[Step]:
    """Every named regime, in one direction. It ends with nothing held."""
    large = 45 * MIB // 8
    return [
        *(allocate(0, owner, 100), allocate(1, owner, large), send("share", 1, 2, count=large)),
        *(on(1, "add"), on(2, "add"), send("share", 1, 3, 3 * MIB, 5000, stride=3, dtype="bfloat16")),
        *(on(3, "add"), allocate(4, owner, large), send("share", 4, 5, count=large, late_write=True)),
        *(send("export", 0, 6, 7, 50, dtype="uint8"), on(0, "drop"), on(1, "drop")),
        collect(owner) | ({"short": True} if owner else {}),
        *(allocate(0, owner, 100), allocate(1, owner, large), on(6, "receive"), on(2, "drop"), on(3, "drop")),
        *(collect(owner), allocate(2, owner, large), send("share", 2, 3, count=large), on(3, "add")),
        send("share", 0, 7, count=100, empty_view=True),  # a storage that starts inside its chunk
        *(on(name, "drop") for name in range(8)),
        collect(owner),
    ]


_EACH_KIND = [send("share", 0, name, dtype="float64", kind=kind) for name, kind in enumerate(KINDS, 1)]
_EACH_LAYOUT = [
    send("share", 0, name, 1, 5, dtype="int32", layout=way) for name, way in enumerate(LAYOUTS, 5)
]
TOUR = [*_tour(0), *_tour(1), allocate(0, 0, 10), *_EACH_KIND, *_EACH_LAYOUT]

GROUP_TOUR = [
    *(
        allocate(0, 1, 1000),
        send("share", 0, 1, count=1000, to=2),
        send("share", 0, 2, count=1000, to=0, late_write=True, elsewhere=True),
    ),
    *(on(name, "add") | {"signal": name, "wait": wait} for wait in (*WAITS, "wait") for name in (1, 0)),
    *(on(0, "add") | {"signal": 2, "wait": wait, "borrowed": True} for wait in WAITS),
    *(on(0, "add") | {"signal": 2, "borrowed": way, "new_events": True} for way in (True, False, False)),
    *(allocate(3, 1, 1000), send("share", 3, 4, count=1000, to=2), on(3, "drop")),
    *({"op": "fork", "side": 2}, collect(1), allocate(3, 1, 1000), send("share", 3, 5, count=1000, to=2)),
    *(on(name, "drop") for name in (3, 5)),
    *(on(4, "drop") | {"late_write": True}, allocate(3, 1, 1000), on(3, "drop")),
    *(send("export", 0, 3), on(3, "discard")),
    *(
        allocate(3, 2, 1000),
        send("share", 3, 4, to=0),
        {"op": "exit", "side": 2},
        on(0, "add"),
        on(4, "drop"),
    ),
    *(allocate(3, 0, 1000), send("share", 3, 4), {"op": "kill", "side": 1}, on(3, "add"), on(2, "drop")),
]
"""The regimes of a group."""


def large_tensor(words: int) -> list[Step]:
    """All of it is shared and written by the reader, and so is a view of its far end."""
    return [
        *(allocate(0, 0, 3 * MIB), allocate(1, 0, words), send("share", 1, 2, count=words), on(2, "add")),
        *(send("share", 1, 3, words - 1000, 1000, dtype="uint8"), on(3, "add"), on(1, "add"), on(1, "drop")),
        collect(0),
    ]


def far_into_a_segment(words: int) -> list[Step]:
    """The shared tensor is cut from a cached block, behind one of this size."""
    whole, first = (allocate(0, 0, size) | {"untouched": True} for size in (words + MIB, words))
    steps = [whole, on(0, "drop"), first, allocate(1, 0, MIB // 2)]
    return [*steps, send("share", 1, 2, count=MIB // 2), on(2, "add")]


def behind_a_margin(words: int) -> list[Step]:
    """All of a large storage is imported, and only its end is used."""
    steps = [allocate(8, 0, 1000) | {"margin": words}, send("share", 8, 9, count=1000), on(9, "add")]
    return [*steps, on(9, "drop"), on(8, "drop"), collect(0)]


def turnover(batches: int) -> list[Step]:
    """A reader keeps one tensor while thousands of messages come and go, as a data loader's batches do."""
    batch = [allocate(12, 0, 10), send("share", 12, 13, times=2000), on(13, "drop"), on(12, "drop")]
    batch[1]["company"] = 150  # more storages than torch's cache of imports begins with
    kept = [allocate(10, 0, 10), send("share", 10, 11, count=10), on(10, "drop")]
    return [*kept, *[*batch, collect(0)] * batches, on(11, "drop"), collect(0)]


def flat_buffer(views: int) -> list[Step]:
    """As a model's weights are shared: each is a view. The next share finds all their events in use."""
    return [
        *(allocate(4, 1, 1000), send("share", 4, 5, times=views, dtype="bfloat16", kind="parameter")),
        *(allocate(6, 1, 1000), send("share", 6, 7, count=1000, late_write=True), on(4, "drop"), collect(1)),
        *(on(5, "drop"), collect(1)),
    ]


def many_tensors(count: int) -> list[Step]:
    """As a model's weights are shared: all at once. Each takes half of a small segment."""
    steps = [allocate(name, 0, MIB // 8) for name in range(count)]
    return steps + [send("share", name, count + name, count=MIB // 8) for name in range(0, count, 2)]
