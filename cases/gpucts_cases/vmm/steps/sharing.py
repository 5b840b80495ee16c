"""Steps that share memory through file descriptors, within a process or between two."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from gpucts_cases.kits.steps.lines import in_process
from gpucts_cases.kits.steps.step import Uses
from gpucts_cases.vmm.steps.base import LiveFd, LiveHandle, NewFd, NewHandle, VmmStep, goals_met
from gpucts_reference.vmm.contract import Violation, misuse
from gpucts_reference.vmm.model import Descriptor, Effects, Handle, Memory, Model


@dataclass(frozen=True, kw_only=True)
class Export(VmmStep):
    """Exports a shareable handle as an fd."""

    handle: LiveHandle
    fd: NewFd

    def apply(self, model: Model) -> Effects:
        model.fds[self.fd] = Descriptor(self.process, model.handles[self.handle].memory)
        return Effects(new_fd=self.fd)

    def code(self, model: Model) -> Iterator[str]:
        yield f"{self.result()} = driver.export_fd(handles[{self.handle!r}])"
        yield f"os.fstat({self.result()})"

    def result(self) -> str:
        return f"fds[{self.fd!r}]"

    def violation(self, model: Model) -> Violation | None:
        handle = model.handles[self.handle]
        if handle.imported:
            return misuse("the handle was imported")
        return None if handle.memory.shareable else misuse("the memory was not created shareable")


@dataclass(frozen=True, kw_only=True)
class Import(VmmStep):
    """Imports an fd as a handle."""

    handle: NewHandle
    fd: Annotated[str | None, Uses("fds")] = None
    instead: Literal["closed", "ordinary"] | None = None
    """For a misuse: the kind of fd to pass in place of an exported one."""

    def __post_init__(self) -> None:
        if (self.fd is None) == (self.instead is None):
            raise ValueError("give either fd or instead")

    def apply(self, model: Model) -> Effects:
        memory = Memory(0, shareable=False)
        if self.fd is not None:
            model.fds[self.fd].was_imported = True
            memory = model.fds[self.fd].memory
        model.handles[self.handle] = Handle(self.process, memory, self.handle, imported=True)
        return Effects(new_handle=self.handle)

    def code(self, model: Model) -> Iterator[str]:
        if self.instead:
            yield "fd = os.open(os.devnull, os.O_RDWR)"
        if self.instead == "closed":
            yield "os.close(fd)"
        fd = "fd" if self.instead else f"fds[{self.fd!r}]"
        yield f"{self.result()} = driver.import_fd({fd}, by_pointer)"

    def result(self) -> str:
        return f"handles[{self.handle!r}]"

    def violation(self, model: Model) -> Violation | None:
        return misuse("the fd is no exported one") if self.instead else None

    def goals(self, model: Model) -> Iterator[str]:
        fd = model.fds[str(self.fd)]
        return goals_met(
            {
                self.op: True,
                "imported twice": fd.was_imported,
                "import after release": not model.has_handle(fd.memory) and not model.is_mapped(fd.memory),
                "import after the exporter's exit": fd.memory.outlived_creator,
            }
        )


@dataclass(frozen=True, kw_only=True)
class Send(VmmStep):
    """Gives the other process a copy of an fd, over a Unix socket."""

    controls_second_process = True

    fd: LiveFd
    copy: NewFd

    def apply(self, model: Model) -> Effects:
        model.fds[self.copy] = Descriptor(1 - self.process, model.fds[self.fd].memory)
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        sent, copy = f"Fd(fds[{self.fd!r}])", f"fds[{self.copy!r}]"
        if self.process:
            yield f"{copy} = int(second.evaluate({sent!r}))"
        else:
            yield f"second.assign('received', {sent})"
            yield from in_process("second", [f"{copy} = int(received)"])

    def goals(self, model: Model) -> Iterator[str]:
        yield f"send to the {'first' if self.process else 'second'} process"


@dataclass(frozen=True, kw_only=True)
class Close(VmmStep):
    """Closes an fd."""

    fd: LiveFd

    def apply(self, model: Model) -> Effects:
        del model.fds[self.fd]
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        yield f"os.close(fds[{self.fd!r}])"


@dataclass(frozen=True, kw_only=True)
class Exit(VmmStep):
    """Kills the second process, so that it frees nothing; memory that the first still refers to lives on."""

    controls_second_process = True

    process: Literal[1] = 1

    def apply(self, model: Model) -> Effects:
        for table in model.reservations, model.handles, model.fds:
            for name in [name for name, thing in table.items() if thing.process == 1]:
                del table[name]
        for memory in model.created_by_second:
            memory.outlived_creator = True
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        yield "second.kill()"
