"""Writes a program down step by step, with the model at its side."""

import itertools
from typing import Any, Literal, cast

from gpucts.host import Call
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.vmm.calls import GRANULE
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.contents import ExpectAccessDenied, Read, Write
from gpucts_cases.vmm.steps.handles import Create, Properties, Release, Retain
from gpucts_cases.vmm.steps.ranges import AddressFree, GetAccess, Map, Reserve, SetAccess, Unmap
from gpucts_cases.vmm.steps.sharing import Close, Exit, Export, Import, Send
from gpucts_cases.vmm.worker.patterns import PATTERNS
from gpucts_reference.vmm.model import Mapping, Model


class Builder:
    """Each method adds one valid step, in the process that owns what it names, and returns any new name."""

    def __init__(self, least_chunk: int = GRANULE, by: str = "copy", first_pattern: int = 1) -> None:
        self.model = Model()
        self.steps: list[VmmStep] = []
        self.least_chunk, self.by = least_chunk, by
        self.thread = 0
        self.cut = 0
        """For the copies that follow. See the field of that name in a read or write."""
        self._pattern = first_pattern
        self._numbers = itertools.count()

    def call(self, *more_steps: VmmStep, **options: Any) -> Call:
        return {"least_chunk": self.least_chunk, "steps": to_data([*self.steps, *more_steps]), **options}

    def allows(self, step: VmmStep) -> bool:
        return step.can_run(self.model) and not step.objection(self.model)

    def add(self, kind: type[VmmStep], process: int, **fields: Any) -> None:
        step = kind(process=cast(Literal[0, 1], process), thread=self.thread, **fields)
        assert self.allows(step), step
        step.apply(self.model)
        self.steps.append(step)

    def _add_new(self, kind: type[VmmStep], process: int, field: str, letter: str, **fields: Any) -> str:
        name = f"{letter}{next(self._numbers)}"
        self.add(kind, process, **{field: name}, **fields)
        return name

    def _add_at(self, kind: type[VmmStep], reservation: str, at: float, **fields: Any) -> None:
        self.add(kind, self.model.reservations[reservation].process, reservation=reservation, at=at, **fields)

    def reserve(self, chunks: int, process: int = 0, **placement: Any) -> str:
        return self._add_new(Reserve, process, "reservation", "r", chunks=chunks, **placement)

    def address_free(self, reservation: str) -> None:
        reserved = self.model.reservations[reservation]
        self.add(AddressFree, reserved.process, reservation=reservation, chunks=reserved.chunks)

    def create(self, chunks: int, process: int = 0, shareable: bool = False) -> str:
        return self._add_new(Create, process, "handle", "h", chunks=chunks, shareable=shareable)

    def release(self, handle: str) -> None:
        self.add(Release, self.model.handles[handle].process, handle=handle)

    def properties(self, handle: str) -> None:
        self.add(Properties, self.model.handles[handle].process, handle=handle)

    def map(self, reservation: str, at: int, handle: str) -> None:
        self._add_at(Map, reservation, at, chunks=self.model.handles[handle].memory.chunks, handle=handle)

    def unmap(self, reservation: str, at: int) -> None:
        self._add_at(Unmap, reservation, at, chunks=self.mapping(reservation, at).chunks)

    def set_access(self, reservation: str, at: int, chunks: int, access: str, peer: bool = False) -> None:
        self._add_at(SetAccess, reservation, at, chunks=chunks, access=access, peer=peer)

    def get_access(self, reservation: str, at: float) -> None:
        self._add_at(GetAccess, reservation, at)

    def retain(self, reservation: str, at: float) -> str:
        process = self.model.reservations[reservation].process
        return self._add_new(Retain, process, "handle", "h", reservation=reservation, at=at)

    def look_up(self, reservation: str, at: float) -> None:
        """Adds a Retain whose handle is compared, but neither used nor released."""
        self._add_at(Retain, reservation, at)

    def write(self, reservation: str, at: int, chunks: int = 1, by: str = "", peer: bool = False) -> None:
        self._pattern = 0 if self._pattern + chunks > PATTERNS else self._pattern
        self._add_at(Write, reservation, at, chunks=chunks, pattern=self._pattern, **self._means(by, peer))
        self._pattern += chunks

    def read(self, reservation: str, at: int, chunks: int = 1, by: str = "", peer: bool = False) -> None:
        self._add_at(Read, reservation, at, chunks=chunks, **self._means(by, peer))

    def _means(self, by: str, peer: bool) -> dict[str, Any]:
        by = by or self.by
        return {"by": by, "peer": peer, "cut": self.cut if by == "copy" else 0}

    def can_transfer(self, to: str, reservation: str, at: int, chunks: int = 1, peer: bool = False) -> bool:
        """`to` is "read" or "write"."""
        place: Any = {"reservation": reservation, "at": at, "chunks": chunks, "by": "copy", "peer": peer}
        step = Read(**place) if to == "read" else Write(**place, pattern=0)
        return not step.violation(self.model)

    def expect_access_denied(self, reservation: str, at: int, to: Any) -> None:
        """Adds nothing where the copy is allowed."""
        if not ExpectAccessDenied(reservation=reservation, at=at, to=to).violation(self.model):
            self._add_at(ExpectAccessDenied, reservation, at, to=to)

    def export(self, handle: str) -> str:
        return self._add_new(Export, self.model.handles[handle].process, "fd", "f", handle=handle)

    def send(self, fd: str) -> str:
        return self._add_new(Send, self.model.fds[fd].process, "copy", "f", fd=fd)

    def import_(self, fd: str) -> str:
        return self._add_new(Import, self.model.fds[fd].process, "handle", "h", fd=fd)

    def close(self, fd: str) -> None:
        self.add(Close, self.model.fds[fd].process, fd=fd)

    def exit(self) -> None:
        self.add(Exit, 1)

    # Several steps at once

    def attach(self, reservation: str, at: int, handle: str, access: str = "read-write") -> None:
        """Maps, and grants access."""
        self.map(reservation, at, handle)
        self.set_access(reservation, at, self.model.handles[handle].memory.chunks, access)

    def filled(self, reservation: str, at: int, chunks: int = 1, shareable: bool = False) -> str:
        """Creates memory, maps it read-write and writes it."""
        handle = self.create(chunks, self.model.reservations[reservation].process, shareable)
        self.attach(reservation, at, handle)
        self.write(reservation, at, chunks)
        return handle

    def mapping(self, reservation: str, at: int) -> Mapping:
        return self.model.reservations[reservation].within(at, 1)[0]
