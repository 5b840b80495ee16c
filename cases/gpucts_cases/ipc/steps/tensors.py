"""Steps that allocate, write and drop tensors. A tensor consists of int64 words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from gpucts_cases.ipc.steps.base import (
    DROPPING_THREAD,
    HeldTensor,
    IpcStep,
    NewName,
    ProcessNumber,
    addition,
    call_in,
    wait_in,
)
from gpucts_cases.kits.steps.lines import for_the_checks, within
from gpucts_cases.kits.steps.step import Between, Positive, Whole
from gpucts_reference.allocator import rounder_sizes
from gpucts_reference.ipc.model import Effects, Memory, Model, View

Wait = Literal["wait", "synchronize", "query"]


@dataclass(frozen=True, kw_only=True)
class Allocate(IpcStep):
    """Allocates a tensor in a process, and writes a pattern to it."""

    tensor: NewName
    process: ProcessNumber
    words: Positive
    margin: Whole = 0
    """Words of its storage that come before the tensor."""
    tail: Annotated[int, Between(0, 7)] = 0
    """Bytes of its storage that come after the tensor."""
    own_pool: bool = False
    """It comes from a MemPool of its own, which it outlives."""
    unwritten: bool = False
    """It only takes up room, and may only be dropped."""

    def apply(self, model: Model) -> Effects:
        model.join(self.process)
        memory = Memory(self.process, self.margin + self.words, model.number, self.tail, self.unwritten)
        model.memories.append(memory)
        model.views[self.tensor] = View(memory, range(self.margin, memory.words), self.process)
        return Effects(allocated=self.tensor)

    def code(self, model: Model) -> Iterator[str]:
        return self.call(self.process, self._body(model))

    def _body(self, model: Model) -> Iterator[str]:
        tensor, number = f"tensors[{self.tensor}]", model.number + 1
        size = 8 * (self.margin + self.words) + self.tail
        pool = ["torch.cuda.use_mem_pool(torch.cuda.MemPool())"] if self.own_pool else []
        if model.options.resizing_storages or self.margin or self.tail:
            request = f'torch.empty({size}, dtype=torch.uint8, device="cuda").untyped_storage()'
            if model.options.resizing_storages:
                request = f"resize_or_allocate(storages, {self.tensor}, {size})"
            yield from within(pool, [f"storage = {request}"])
            empty = 'torch.empty(0, dtype=torch.int64, device="cuda")'
            yield f"{tensor} = {empty}.set_(storage, {self.margin}, [{self.words}], [1])"
        else:
            yield from within(
                pool, [f'{tensor} = torch.empty({self.words}, dtype=torch.int64, device="cuda")']
            )
        if not self.unwritten:
            yield f"kernels.count({tensor}, {(number << 32) + self.margin:#x})"
        yield for_the_checks(f"addresses[{number}] = {tensor}.untyped_storage().data_ptr()")

    def needs(self) -> Iterator[str]:
        if self.own_pool:
            yield "pools"

    def simpler(self) -> Iterator["Allocate"]:
        yield from super().simpler()
        yield from (replace(self, words=size // 8) for size in rounder_sizes(8 * self.words))

    def doubled(self) -> "Allocate":
        return replace(self, words=2 * self.words)

    @property
    def is_quick_to_repeat(self) -> bool:
        return not self.unwritten  # such a tensor is usually huge


@dataclass(frozen=True, kw_only=True)
class Add(IpcStep):
    """The process that holds a tensor adds the step's number to each of its words."""

    tensor: HeldTensor
    waiter: ProcessNumber | None = None
    """If set, the write stays queued, and this process waits for it by an interprocess event."""
    wait: Wait = "wait"
    """The event's method with which it waits."""
    waiters_event: bool = False
    """The writer records the waiter's event, and not its own."""
    new_events: bool = False
    """All processes first drop their earlier events."""

    def objection(self, model: Model) -> str | None:
        if not model.views[self.tensor].is_readable:
            return "this tensor may only be dropped"
        return "the writer cannot be the waiter" if self.waiter == model.holder(self.tensor) else None

    def apply(self, model: Model) -> Effects:
        model.add_to(self.tensor)
        if self.waiter is None:
            return Effects(added_to=self.tensor)
        model.join(self.waiter)
        writer = model.holder(self.tensor)
        return Effects(
            added_to=self.tensor,
            write_queued_in=writer,
            waiter=self.waiter,
            event=(self.waiter, writer) if self.waiters_event else (writer, self.waiter),
            drops_events=self.new_events,
        )

    def code(self, model: Model) -> Iterator[str]:
        writer = model.holder(self.tensor)
        if self.waiter is None:
            yield from self.call(writer, [addition(model, self.tensor), "torch.cuda.synchronize()"])
            return
        yield from wait_in(self.waiter)  # its start would outlast the write
        creator, clear = self.waiter if self.waiters_event else writer, []
        if self.new_events:
            clear = ["events.clear()"]
            # The creator goes last, so that its new event is likely to get the address of the old one.
            for process in (other for other in model.running if other != creator):
                yield from call_in(process, clear)
        write = addition(model, self.tensor, delay=1)
        export = f"return events.export({'receiving_stream' if model.options.receiving_streams else ''})"
        if self.waiters_event:
            yield from self.call(self.waiter, [*clear, export], result="event")
            yield from self.call(writer, [write, "events.opened(message).record()"], message="event")
            yield from self.call(self.waiter, [self._waiting("events.own()")])
        else:
            yield from self.call(writer, [*clear, write, "events.own().record()", export], result="event")
            yield from self.call(self.waiter, [self._waiting("events.opened(message)")], message="event")

    def _waiting(self, event: str) -> str:
        return f"while not {event}.query(): pass" if self.wait == "query" else f"{event}.{self.wait}()"

    def in_rounds(self) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Drop(IpcStep):
    """The process that holds a tensor drops it."""

    tensor: HeldTensor
    queued_write: bool = False
    """A write to it is still queued, and the owner collects at once. An allocation next does not wait."""

    def objection(self, model: Model) -> str | None:
        if self.queued_write and not model.views[self.tensor].is_readable:
            return "this tensor may not be written"
        return None

    def apply(self, model: Model) -> Effects:
        process = model.holder(self.tensor)
        if self.queued_write:
            model.add_to(self.tensor)
            effects = Effects(write_queued_in=process)
        else:
            effects = Effects(dropped_last_import_in=process if self._is_last_import(model) else None)
        del model.views[self.tensor]
        return effects

    def code(self, model: Model) -> Iterator[str]:
        view, process = model.views[self.tensor], model.holder(self.tensor)
        lines = [f"del tensors[{self.tensor}]"]
        if model.options.resizing_storages and view.is_own:
            lines.append(f"storages[{self.tensor}].resize_(0)")
        drop = self.call(process, lines, thread=DROPPING_THREAD if model.options.dropping_threads else 0)
        if self.queued_write:
            yield from call_in(process, [addition(model, self.tensor, delay=1)])
            yield from drop
            yield from call_in(view.memory.owner, ["torch.cuda.ipc_collect()"])
        elif model.checks_mappings and self._is_last_import(model):
            yield from map(for_the_checks, call_in(process, [f"mapping.before_drop(tensors[{self.tensor}])"]))
            yield from drop
            yield from map(for_the_checks, call_in(process, ["mapping.after_drop()"]))
        else:
            yield from drop

    def _is_last_import(self, model: Model) -> bool:
        """Imports from one owner may share a mapping. All owners that have ended count as one."""

        def source(view: View) -> tuple[int | None, int | None]:
            return view.process, None if view.memory.orphaned else view.memory.owner

        view = model.views[self.tensor]
        return not view.is_own and [*map(source, model.views.values())].count(source(view)) == 1

    def in_rounds(self) -> "Drop":
        return replace(self, queued_write=False)
