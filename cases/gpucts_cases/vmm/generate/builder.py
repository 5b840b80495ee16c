"""Writes a sequence down step by step, with the model at its side."""

import itertools
from typing import Any

from gpucts.host import Call
from gpucts_cases.vmm.calls import GRANULE
from gpucts_cases.vmm.worker.patterns import PATTERNS
from gpucts_reference.vmm import Mapping, Model, Step
from gpucts_reference.vmm.contract import objection


class Builder:
    """Each method adds one allowed step, in the process that owns what it names, and returns any new name."""

    def __init__(self, least_chunk: int = GRANULE, by: str = "copy", first_pattern: int = 1) -> None:
        self.model = Model()
        self.steps: list[Step] = []
        self.least_chunk, self.by = least_chunk, by
        self.thread = 0
        self.cut = 0
        """If set, each copy is cut this many bytes from its start, and from its first chunk's end."""
        self._pattern = first_pattern
        self._numbers = itertools.count()

    def call(self, **more: Any) -> Call:
        return {"least_chunk": self.least_chunk, "steps": list(self.steps), **more}

    def allows(self, step: Step) -> bool:
        return objection(self.model, step) is None

    def add(self, op: str, process: int, **arguments: Any) -> None:
        step = {"op": op, "process": process, **arguments} | ({"thread": self.thread} if self.thread else {})
        step |= {"cut": self.cut} if self.cut and step.get("by") == "copy" else {}
        assert self.allows(step), f"{step}: {objection(self.model, step)}"
        self.model.apply(step)
        self.steps.append(step)

    def _make(self, op: str, process: int, key: str, letter: str, **arguments: Any) -> str:
        name = f"{letter}{next(self._numbers)}"
        self.add(op, process, **{key: name}, **arguments)
        return name

    def _at(self, op: str, reservation: str, at: float, card: int = 0, **arguments: Any) -> None:
        process = self.model.reservations[reservation].process
        self.add(op, process, reservation=reservation, at=at, **arguments, **({"card": card} if card else {}))

    def reserve(self, chunks: int, process: int = 0, **placement: Any) -> str:
        return self._make("reserve", process, "reservation", "r", chunks=chunks, **placement)

    def address_free(self, reservation: str) -> None:
        reserved = self.model.reservations[reservation]
        self.add("address_free", reserved.process, reservation=reservation, chunks=reserved.chunks)

    def create(self, chunks: int, process: int = 0, shareable: bool = False) -> str:
        return self._make("create", process, "handle", "h", chunks=chunks, shareable=shareable)

    def release(self, handle: str) -> None:
        self.add("release", self.model.handles[handle].process, handle=handle)

    def properties(self, handle: str) -> None:
        self.add("properties", self.model.handles[handle].process, handle=handle)

    def map(self, reservation: str, at: int, handle: str) -> None:
        self._at("map", reservation, at, chunks=self.model.handles[handle].memory.chunks, handle=handle)

    def unmap(self, reservation: str, at: int) -> None:
        self._at("unmap", reservation, at, chunks=self.mapping(reservation, at).chunks)

    def set_access(self, reservation: str, at: int, chunks: int, access: str, card: int = 0) -> None:
        self._at("set_access", reservation, at, card, chunks=chunks, access=access)

    def get_access(self, reservation: str, at: float) -> None:
        self._at("get_access", reservation, at)

    def retain(self, reservation: str, at: float) -> str:
        process = self.model.reservations[reservation].process
        return self._make("retain", process, "handle", "h", reservation=reservation, at=at)

    def look_up(self, reservation: str, at: float) -> None:
        """A Retain whose handle is compared, but neither used nor released."""
        self._at("retain", reservation, at)

    def write(self, reservation: str, at: int, chunks: int = 1, by: str = "", card: int = 0) -> None:
        self._pattern = 0 if self._pattern + chunks > PATTERNS else self._pattern
        self._at("write", reservation, at, card, chunks=chunks, pattern=self._pattern, by=by or self.by)
        self._pattern += chunks

    def read(self, reservation: str, at: int, chunks: int = 1, by: str = "", card: int = 0) -> None:
        self._at("read", reservation, at, card, chunks=chunks, by=by or self.by)

    def trespass(self, reservation: str, at: int, to: str) -> None:
        """Adds nothing where the copy is allowed."""
        process = self.model.reservations[reservation].process
        if self.allows(
            {"op": "trespass", "process": process, "reservation": reservation, "at": at, "to": to}
        ):
            self._at("trespass", reservation, at, to=to)

    def export(self, handle: str) -> str:
        return self._make("export", self.model.handles[handle].process, "fd", "f", handle=handle)

    def send(self, fd: str) -> str:
        return self._make("send", self.model.fds[fd].process, "copy", "f", fd=fd)

    def import_(self, fd: str) -> str:
        return self._make("import", self.model.fds[fd].process, "handle", "h", fd=fd)

    def close(self, fd: str) -> None:
        self.add("close", self.model.fds[fd].process, fd=fd)

    def exit(self) -> None:
        self.add("exit", 1)

    # Several steps at once

    def attach(self, reservation: str, at: int, handle: str, access: str = "read-write") -> None:
        """Maps, and grants access."""
        self.map(reservation, at, handle)
        self.set_access(reservation, at, self.model.handles[handle].memory.chunks, access)

    def filled(self, reservation: str, at: int, chunks: int = 1, shareable: bool = False) -> str:
        """New memory, mapped read-write and written."""
        handle = self.create(chunks, self.model.reservations[reservation].process, shareable)
        self.attach(reservation, at, handle)
        self.write(reservation, at, chunks)
        return handle

    def mapping(self, reservation: str, at: int) -> Mapping:
        return self.model.reservations[reservation].within(at, 1)[0]
