"""Generates programs of processes that share tensors."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, get_args

from hypothesis import strategies as st

from gpucts.host import Call
from gpucts_cases.ipc.calls import REPEATED_STEPS
from gpucts_cases.ipc.saved import share_each
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.steps.messages import Discard, Export, Forward, Receive, Share
from gpucts_cases.ipc.steps.processes import Collect, Exit, Fork, Kill
from gpucts_cases.ipc.steps.tensors import Add, Allocate, Drop, Wait
from gpucts_cases.kits.segments import any_size, sizes
from gpucts_cases.kits.steps.planner import Moves, StepPlanner
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS
from gpucts_reference.allocator import MIB
from gpucts_reference.ipc.model import PROCESSES, Dtype, Kind, Layout, Model, View

_MOST_VIEWS = 10
_MOST_WORDS = 100 * MIB  # so that a program can share the GPU with others
_DRAWN_OPTIONS = (
    "side_streams",
    "receiving_streams",
    "resizing_storages",
    "dropping_threads",
    "messaging_threads",
)


def footprint_calls(settings: dict[str, Any]) -> st.SearchStrategy[Call]:
    words = st.just(5 * MIB) | sizes.map(lambda size: -(-size // 8))
    drawn: dict[str, st.SearchStrategy[Any]] = {
        "words": st.lists(words, min_size=2, max_size=5),
        "owner": st.sampled_from([1, 0]),
    }
    given = {"settings": settings, "rounds": LEAST_ROUNDS, "whole_card": False}
    return st.fixed_dictionaries(drawn).map(
        lambda each: given | {"steps": to_data(share_each(each["words"], each["owner"]))}
    )


class Sharing(StepPlanner[IpcStep]):
    """Two processes. Only `Group` sends a storage under a queued write to a reader that already holds it."""

    processes = 2

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str] = ()) -> None:
        super().__init__(seed, settings)
        self.model = Model()
        self.options = {name: True for name in _DRAWN_OPTIONS if self.chance(0.5)}
        self.uses_pools = "pools" not in lacking and self.chance(0.5)

    def call(self) -> Call:
        return super().call() | self.options

    def take(self, step: IpcStep) -> None:
        """Adds the step, if it is possible."""
        if self.uses_pools and isinstance(step, Allocate):
            step = replace(step, own_pool=self.other_spelling())
        if step.can_run(self.model) and not step.objection(self.model):
            step.take(self.model)
            self.steps.append(step)

    def names(self, wanted: Callable[[View], bool]) -> list[int]:
        return sorted(name for name, view in self.model.views.items() if wanted(view))

    def unused_name(self) -> int:
        return min(set(range(len(self.model.views) + 1)) - self.model.views.keys())

    def any_tensor(self) -> int:
        return self.pick(sorted(self.model.tensors))

    def any_message(self) -> int:
        return self.pick(sorted(self.model.messages))

    def words(self) -> int:
        return -(-any_size(self.random, 45 * MIB) // 8)

    def moves(self) -> Moves:
        moves: Moves = [lambda: self.collect(self.pick(range(self.processes)))]
        has_room = len(self.model.views) < _MOST_VIEWS
        if has_room and self.names(lambda view: view.is_own):
            moves += [self.send] * 6
        if has_room and sum(memory.words for memory in self.model.memories) < _MOST_WORDS:
            moves += [self.allocate] * 3
        if self.model.tensors:
            moves += [self.drop] * 5 + [self.add] * 3
        if self.model.messages:
            moves += [lambda: self.take(Receive(tensor=self.any_message()))] * 2
        return moves

    def allocate(self) -> None:
        process, words = self.pick(range(self.processes)), self.words()
        tail = self.pick([*[0] * 7, *range(1, 8)])
        self.take(Allocate(tensor=self.unused_name(), process=process, words=words, tail=tail))

    def send(self) -> None:
        view = self.model.views[tensor := self.pick(self.names(lambda view: view.is_own))]
        fields: dict[str, Any] = {
            "stride": self.pick([1, 1, 2, 3, 64]),
            "dtype": self.pick(get_args(Dtype)),
            "kind": self.pick(get_args(Kind)),
            "layout": self.pick(get_args(Layout)),
            "empty_view": self.chance(0.2),
            "count": len(view.indices),
        }
        kind = self.pick([Share, Share, Export])
        if self.chance(0.5):
            fields |= {"start": self.words() % len(view.indices), "count": self.words()}
        fields["to"] = self.reader_for(view)
        if kind is Share:
            fields |= self.timing(view)
            if not fields.get("queued_write") and self.chance(0.3):  # reading them would wait for the write
                fields["small_tensors"] = self.pick([1, 2, 5])
        self.take(kind(tensor=tensor, name=self.unused_name(), **fields))

    def reader_for(self, view: View) -> int | None:
        return None

    def timing(self, view: View) -> dict[str, bool]:
        """The fields of a share that say on which stream it is made, and whether a write is queued."""
        if self.may_queue_write(view) and self.chance(0.3):
            return {"queued_write": True, "other_stream": self.chance(0.5)}
        return {}

    def may_queue_write(self, view: View) -> bool:
        return all(
            other.process in (None, view.process) for other in self.model.views_of(view.memory).values()
        )

    def add(self) -> None:
        self.take(Add(tensor=self.any_tensor()))

    def drop(self) -> None:
        owner = self.model.views[tensor := self.any_tensor()].memory.owner
        self.take(Drop(tensor=tensor))
        if self.chance(0.3):
            self.collect(owner)

    def collect(self, process: int) -> None:
        self.take(Collect(process=process, by_oom=len(self.steps) % 2 == 1))


class Repeatable(Sharing):
    """For rounds that must leave nothing behind. Next to nothing is written, so tensors may be large."""

    def plan(self, length: int) -> Call:
        """Smoke has one program, so each imports a large storage, and one that its reader has dropped."""
        for tensor in 0, 2:
            self.allocate()
            self.take(Share(tensor=tensor, name=tensor + 1))
        self.drop_and_send_again(self.model.views[3])
        return super().plan(length) | {"dropping_threads": True, "rounds": LEAST_ROUNDS}

    def take(self, step: IpcStep) -> None:
        if isinstance(step, REPEATED_STEPS):
            super().take(step)

    def words(self) -> int:
        return super().words() if len(self.model.memories) % 3 else self.random.randint(25 * MIB, 50 * MIB)

    def timing(self, view: View) -> dict[str, bool]:
        return {"other_stream": self.chance(0.3)} if self.may_queue_write(view) else {}

    def drop(self) -> None:
        view = self.model.views[self.any_tensor()]
        if view.is_own or self.chance(0.4):
            super().drop()
        else:
            self.drop_and_send_again(view)

    def drop_and_send_again(self, view: View) -> None:
        """A reader drops all its views of a storage, and is then sent that storage again."""
        for tensor in self.names(lambda other: other.memory is view.memory and other.process == view.process):
            self.take(Drop(tensor=tensor))
        for tensor in self.names(lambda other: other.memory is view.memory and other.is_own):
            self.take(Share(tensor=tensor, name=self.unused_name()))


class Group(Sharing):
    """Three processes, with events between them. Messages get lost or copied, and processes end."""

    processes = PROCESSES

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str] = ()) -> None:
        super().__init__(seed, settings, lacking)
        self.main_reader = self.pick(range(PROCESSES))
        self.copies_messages = self.chance(0.2)  # a known defect keeps such a program from running
        self.endings: list[type[Exit | Kill]] = [Kill] if "orderly exits" in lacking else [Exit, Kill]

    def words(self) -> int:
        """Most tensors are small, so that programs can be long."""
        return super().words() if self.chance(0.2) else self.random.randint(1, 2**14)

    def moves(self) -> Moves:
        moves = super().moves()
        if self.model.messages and self.chance(0.3):
            moves.append(lambda: self.take(Discard(tensor=self.any_message())))
        if self.model.messages and self.copies_messages and len(self.model.views) < _MOST_VIEWS:
            moves += [self.forward] * 3
        if self.send in moves:
            moves += [self.send] * 2 + [self.send_again] * 3
        if self.chance(0.1):
            moves.append(lambda: self.take(Fork(process=self.pick(range(PROCESSES)))))
        endings = sum(isinstance(step, Exit | Kill) for step in self.steps)  # each costs a new context
        if endings < min(2, len(self.steps) // 70) and self.imports():
            moves.append(self.end)
        return moves

    def imports(self) -> list[int]:
        return self.names(lambda view: view.process not in (None, view.memory.owner))

    def reader_for(self, view: View) -> int:
        """It is mostly the same process, which so comes to hold tensors of both the others."""
        weighted = (*range(PROCESSES), self.main_reader, self.main_reader)
        return self.pick(process for process in weighted if process != view.memory.owner)

    def may_queue_write(self, view: View) -> bool:
        return True

    def send_again(self) -> None:
        """Sends a storage to a reader that already holds it, as weights are sent after each update."""
        views = self.model.views
        pairs = [
            (tensor, views[imported].process)
            for tensor in self.names(lambda view: view.is_own)
            for imported in self.imports()
            if views[imported].memory is views[tensor].memory
        ]
        for tensor, reader in self.random.sample(pairs, min(len(pairs), 1)):
            self.take(Share(tensor=tensor, name=(name := self.unused_name()), to=reader))
            if self.chance(0.7):
                self.take(Drop(tensor=name))

    def forward(self) -> None:
        view = self.model.views[message := self.any_message()]
        self.take(Forward(tensor=message, name=self.unused_name(), to=self.reader_for(view)))

    def add(self) -> None:
        view = self.model.views[tensor := self.any_tensor()]
        waiter = self.pick(other.process for other in self.model.views_of(view.memory).values())
        if waiter in (None, view.process):
            self.take(Add(tensor=tensor))
            return
        wait, waiters_event, new_events = self.pick(get_args(Wait)), self.chance(0.4), self.chance(0.4)
        self.take(
            Add(tensor=tensor, waiter=waiter, wait=wait, waiters_event=waiters_event, new_events=new_events)
        )

    def drop(self) -> None:
        """Often the last reader drops it with a write queued, and the owner at once allocates as much."""
        view = self.model.views[tensor := self.any_tensor()]
        if view.is_own or view.memory.orphaned or self.chance(0.5):
            super().drop()
            return
        for other in self.names(lambda other: other.memory is view.memory and other is not view):
            self.take(Drop(tensor=other))
        self.take(Drop(tensor=tensor, queued_write=True))
        self.take(Allocate(tensor=self.unused_name(), process=view.memory.owner, words=view.memory.words))

    def end(self) -> None:
        """Ends a process, mostly one whose tensors others hold. Often they then drop them all."""
        owners = [self.model.views[name].memory.owner for name in self.imports()] * 4
        self.take(self.pick(self.endings)(process=self.pick([*range(PROCESSES), *owners])))
        for tensor in self.names(lambda view: view.memory.orphaned) if self.chance(0.7) else ():
            self.take(Drop(tensor=tensor))
