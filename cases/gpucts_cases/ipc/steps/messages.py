"""Steps that send tensors between processes, in messages that are pickled as torch.multiprocessing does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from gpucts_cases.ipc.steps.base import (
    MESSAGING_THREAD,
    HeldTensor,
    IpcStep,
    NewName,
    PendingMessage,
    ProcessNumber,
    addition,
    wait_in,
)
from gpucts_cases.kits.steps.lines import for_the_checks, within
from gpucts_cases.kits.steps.step import Between, Positive, Whole
from gpucts_reference.ipc.model import (
    ELEMENTS_PER_WORD,
    Dtype,
    Effects,
    Kind,
    Layout,
    Model,
    Options,
    Packing,
    View,
)


@dataclass(frozen=True, kw_only=True)
class Export(IpcStep):
    """The owner of a tensor pickles a view of it, as a message for another process."""

    tensor: HeldTensor
    name: NewName
    """Of the message, and of the tensor that it becomes."""
    to: ProcessNumber | None = None
    """The reader. By default it is 1 if the owner is 0, and otherwise 0."""
    start: Whole = 0
    count: Positive = 1
    """The view has this many words, or as many as there are."""
    stride: Positive = 1
    dtype: Dtype = "int64"
    kind: Kind = "plain"
    layout: Layout = "rows"
    times: Annotated[int, Between(1, 2000)] = 1
    """How often the message holds the view."""
    empty_view: bool = False
    """The message also holds a view of the same storage that has no elements."""

    @property
    def packing(self) -> Packing:
        return Packing(self.dtype, self.kind, self.layout)

    def reader(self, model: Model) -> int:
        if self.to is not None:
            return self.to
        return 1 if model.holder(self.tensor) == 0 else 0

    def objection(self, model: Model) -> str | None:
        view = model.views[self.tensor]
        if not (view.is_own and view.is_readable):
            return "only its owner can send a tensor, and only one that was written"
        if self.start >= len(view.indices):
            return "the view starts beyond the tensor"
        return "the owner cannot be the reader" if self.reader(model) == view.process else None

    def apply(self, model: Model) -> Effects:
        view = model.views[self.tensor]
        indices = view.indices[self.start :: self.stride][: self.count]
        model.views[self.name] = View(view.memory, indices, None, self.reader(model), self.packing)
        return Effects(exported=self.tensor, new_message=self.name)

    def code(self, model: Model) -> Iterator[str]:
        message, body = f"messages[{self.name}]", [*self._sending(model), "return message"]
        yield from self.call(model.holder(self.tensor), body, result=message, thread=_thread(model.options))
        yield for_the_checks(f"handles[{model.number + 1}] = handle_in({message})")

    def _sending(self, model: Model) -> Iterator[str]:
        stride = f":{self.stride}" if self.stride > 1 else ""
        words = f"tensors[{self.tensor}][{self.start}:{self.start + self.count * self.stride}{stride}]"
        as_dtype = "" if self.dtype == "int64" else f".view(torch.{self.dtype})"
        lines = [
            f"rows = {words}.unsqueeze(1){as_dtype}",
            f"message = bytes(ForkingPickler.dumps([{', '.join(self._contents(model.options))}]))",
        ]
        return within(_other_gpu(model.options), lines)

    def _contents(self, options: Options) -> Iterator[str]:
        packing = self.packing
        if packing.small_tensors:
            yield f"*(torch.full([1], n, device=gpus[n % len(gpus)]) for n in range({packing.small_tensors}))"
        if options.sends_empty_tensors:
            yield f"rows.new_empty(0, {ELEMENTS_PER_WORD[self.dtype]})"
        if self.empty_view:
            yield "rows[:0]"
        view = {"rows": "rows", "columns": "rows.t()", "expanded": "rows.expand(2, -1, -1)"}[self.layout]
        view += ".detach()"
        if packing.is_parameter:
            view = f"torch.nn.Parameter({view}, requires_grad={packing.requires_grad})"
        elif packing.requires_grad:
            view += ".requires_grad_()"
        yield view if self.times == 1 else f"*({view} for _ in range({self.times}))"

    @property
    def is_quick_to_repeat(self) -> bool:
        return self.times == 1


@dataclass(frozen=True, kw_only=True)
class Receive(IpcStep):
    """The process that a message is for unpickles it, and so imports the tensor."""

    tensor: PendingMessage

    def apply(self, model: Model) -> Effects:
        view = model.views[self.tensor]
        view.process = view.reader
        model.join(view.reader)
        return Effects(received=self.tensor)

    def code(self, model: Model) -> Iterator[str]:
        view = model.views[self.tensor]
        return self.receiving(view.reader, view.packing, model.options)

    def receiving(self, reader: int, packing: Packing, options: Options) -> Iterator[str]:
        body, message = self._body(packing, options), f"messages.pop({self.tensor})"
        yield for_the_checks("importing = True")
        yield from self.call(reader, body, message=message, thread=_thread(options))
        yield for_the_checks("importing = False")

    def _body(self, packing: Packing, options: Options) -> Iterator[str]:
        stream = ["torch.cuda.stream(receiving_stream)"] if options.receiving_streams else []
        lines = [
            for_the_checks("stream_before = torch.cuda.current_stream()"),
            "contents = pickle.loads(message)",
            for_the_checks("same_stream = torch.cuda.current_stream() == stream_before"),
        ]
        yield from within([*stream, *_other_gpu(options)], lines)
        if options.receiving_streams:
            yield "torch.cuda.current_stream().wait_stream(receiving_stream)"
        as_rows = {"rows": "", "columns": ".t()", "expanded": "[0]"}[packing.layout]
        yield f"tensors[{self.tensor}] = as_words(contents[-1]{as_rows})"
        empty = f"contents[{packing.small_tensors}]" if options.sends_empty_tensors else None
        arguments = f"contents[-1], contents[:{packing.small_tensors}], {empty}, gpus, same_stream"
        yield for_the_checks(f"imports[{self.tensor}] = describe_import({arguments})")


@dataclass(frozen=True, kw_only=True)
class Share(Export):
    """The owner of a tensor exports a view of it, and the reader receives that at once."""

    queued_write: bool = False
    """A write is still queued in the owner, and the reader must see it."""
    delay: Literal[1, 10] = 1
    """With 10, that write stays queued ten times as long."""
    other_stream: bool = False
    """The owner writes and exports on another stream than its usual one."""
    small_tensors: Annotated[int, Between(0, 2000)] = 0
    """So many tensors with storages of their own come in the same message, and are read and dropped."""

    @property
    def packing(self) -> Packing:
        return replace(super().packing, small_tensors=self.small_tensors)

    def apply(self, model: Model) -> Effects:
        effects = replace(super().apply(model), received=self.name)
        Receive(tensor=self.name).apply(model)
        if self.queued_write:
            model.add_to(self.tensor)
            effects.write_queued_in, effects.waiter = model.holder(self.tensor), self.reader(model)
        return effects

    def code(self, model: Model) -> Iterator[str]:
        if self.queued_write:
            yield from wait_in(self.reader(model))  # its start would outlast the write
        yield from super().code(model)
        receive = Receive(tensor=self.name, thread=self.thread)
        yield from receive.receiving(self.reader(model), self.packing, model.options)

    def _sending(self, model: Model) -> Iterator[str]:
        lines = [*super()._sending(model)]
        if self.queued_write:
            lines.insert(0, addition(model, self.tensor, self.delay))
        if not self.other_stream:
            yield from lines
            return
        yield "usual, other = torch.cuda.current_stream(), torch.cuda.Stream()"
        yield "other.wait_stream(usual)"
        yield from within(["torch.cuda.stream(other)"], lines)
        yield "usual.wait_stream(other)"

    def in_rounds(self) -> "Share":
        return replace(self, queued_write=False)


@dataclass(frozen=True, kw_only=True)
class Forward(IpcStep):
    """Copies a message that has not been received, for one more reader."""

    repeatable = False

    tensor: PendingMessage
    name: NewName
    to: ProcessNumber

    def objection(self, model: Model) -> str | None:
        return "the owner cannot be the reader" if self.to == model.views[self.tensor].memory.owner else None

    def apply(self, model: Model) -> Effects:
        model.views[self.name] = replace(model.views[self.tensor], reader=self.to)
        return Effects(new_message=self.name)

    def code(self, model: Model) -> Iterator[str]:
        yield f"messages[{self.name}] = messages[{self.tensor}]"


@dataclass(frozen=True, kw_only=True)
class Discard(IpcStep):
    """Loses a message, so that its tensor's IPC refcount is never decremented."""

    repeatable = False

    tensor: PendingMessage

    def apply(self, model: Model) -> Effects:
        model.views.pop(self.tensor).memory.refcount_stuck = True
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        yield f"del messages[{self.tensor}]"


def _thread(options: Options) -> int:
    return MESSAGING_THREAD if options.messaging_threads else 0


def _other_gpu(options: Options) -> list[str]:
    return ["torch.cuda.device(gpus[-1])"] if options.other_card else []
