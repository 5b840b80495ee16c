"""What all steps on shared tensors have in common."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

from gpucts_cases.kits.steps.lines import indented
from gpucts_cases.kits.steps.step import Between, Creates, Step, Uses, Whole
from gpucts_reference.ipc.model import PROCESSES, Effects, Model

ProcessNumber = Annotated[int, Between(0, PROCESSES - 1)]
NewName = Annotated[Whole, Creates("views")]
"""A message keeps its name when it is received, so tensors and messages have one set of names."""
HeldTensor = Annotated[Whole, Uses("tensors")]
PendingMessage = Annotated[Whole, Uses("messages")]

DROPPING_THREAD, MESSAGING_THREAD = 1, 2
BUSY_CYCLES = 40_000_000
"""Tens of milliseconds, which is longer than an import takes."""


@dataclass(frozen=True, kw_only=True)
class IpcStep(Step[Model, Effects]):
    """Its lines run in the first process, and call on the processes p0, p1 and p2 to do the work."""

    repeatable: ClassVar[bool] = True
    """It leaves nothing behind for good, so a program with it may be repeated to look for leaks."""

    def take(self, model: Model) -> Effects:
        model.number += 1
        return self.apply(model)

    def needs(self) -> Iterable[str]:
        """The features without which it cannot run. Generators leave out what a device lacks."""
        return ()

    def in_rounds(self) -> "IpcStep | None":
        """The step as it is repeated after the observed pass, where nothing is read."""
        return self

    def doubled(self) -> "IpcStep":
        """The same step with twice the memory."""
        return self

    @property
    def is_quick_to_repeat(self) -> bool:
        return self.repeatable

    def call(
        self, process: int, lines: Iterable[str], result: str = "", message: str = "", thread: int = 0
    ) -> Iterator[str]:
        """Like `call_in`, but on the step's own thread if it names one."""
        return call_in(process, lines, result, message, self.thread or thread)


def call_in(
    process: int, lines: Iterable[str], result: str = "", message: str = "", thread: int = 0
) -> Iterator[str]:
    """Runs the lines in a process, as the body of a function of `message` whose value goes to `result`."""
    opening = f"{result} = p{process}.call(" if result else f"p{process}.call("
    closing = f", {message})" if message else ")"
    if thread:
        closing = f"{closing[:-1]}, thread={thread})"
    first, *more = lines
    if more:
        yield f"{opening}'''"
        yield from indented([first, *more])
        yield f"'''{closing}"
    else:
        yield f"{opening}{first!r}{closing}"


def wait_in(process: int) -> Iterator[str]:
    """Waits until the process has started, and the GPU has finished its work."""
    return call_in(process, ["torch.cuda.synchronize()"])


def addition(model: Model, tensor: int, delay: int = 0) -> str:
    """The line that adds the step's number to a tensor. With a delay, that write stays queued for a while."""
    return f"kernels.add(tensors[{tensor}], {model.number + 1}, after_cycles={delay * BUSY_CYCLES})"
