"""A pure model of the virtual memory calls: what cuda.h says exists after each step.

A step is a dict with an "op", the "process" (0 or 1) that takes it, and the names of the reservation, handle
or fd that it uses or makes. Positions ("at") and sizes ("chunks") count chunks, each a multiple of the
granularity. A write gives its chunks the numbered patterns from "pattern" upwards. A "trespass" is a
copy that must be refused, and changes nothing; nor does a "turn_over", in which other chunks come and go.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any

Step = dict[str, Any]
_AT = attrgetter("at")


@dataclass(eq=False)
class Memory:
    chunks: int
    shareable: bool
    patterns: dict[int, int] = field(default_factory=dict)
    """By chunk. What a chunk holds before its first write is unspecified."""
    outlived_creator: bool = False


@dataclass(eq=False)
class Handle:
    """One reference, which needs its own Release."""

    process: int
    memory: Memory
    origin: str
    """The name under which Create or Import returned this value. Retain returns it again."""
    imported: bool = False


@dataclass(eq=False)
class Descriptor:
    process: int
    memory: Memory


@dataclass(eq=False)
class Mapping:
    at: int
    handle: Handle
    access: list[str] = field(default_factory=lambda: ["none", "none"])
    """For the card under test, and for its peer."""

    @cached_property
    def chunks(self) -> int:
        return self.handle.memory.chunks

    @cached_property
    def end(self) -> int:
        return self.at + self.chunks


@dataclass(eq=False)
class Reservation:
    process: int
    chunks: int
    mappings: list[Mapping] = field(default_factory=list)
    """In order of address."""
    former: list[Mapping] = field(default_factory=list)

    def within(self, at: float, chunks: float) -> list[Mapping]:
        """The mappings that overlap a range."""
        first = max(bisect_left(self.mappings, at, key=_AT) - 1, 0)
        nearby = self.mappings[first : bisect_left(self.mappings, at + chunks, key=_AT)]
        return [mapping for mapping in nearby if at < mapping.end]

    def mapping_at(self, at: float) -> Mapping | None:
        return next(iter(self.within(at // 1, 1)), None)

    def place_of(self, chunk: int) -> tuple[Memory, int]:
        """The memory behind a mapped chunk, and which of its chunks that is."""
        (mapping,) = self.within(chunk, 1)
        return mapping.handle.memory, chunk - mapping.at

    def pattern_at(self, chunk: int) -> int | None:
        memory, index = self.place_of(chunk)
        return memory.patterns.get(index)


@dataclass
class Model:
    reservations: dict[str, Reservation] = field(default_factory=dict)
    handles: dict[str, Handle] = field(default_factory=dict)
    fds: dict[str, Descriptor] = field(default_factory=dict)
    created_by_second: list[Memory] = field(default_factory=list)

    def mappings(self) -> Iterator[tuple[str, Mapping]]:
        """Every mapping, with the name of its reservation."""
        for name, reservation in self.reservations.items():
            for mapping in reservation.mappings:
                yield name, mapping

    def apply(self, step: Step) -> None:
        """Take a step to which `contract.objection` has none."""
        process = step["process"]
        match step["op"]:
            case "reserve":
                self.reservations[step["reservation"]] = Reservation(process, step["chunks"])
            case "address_free":
                del self.reservations[step["reservation"]]
            case "create":
                memory = Memory(step["chunks"], step["shareable"])
                self.handles[step["handle"]] = Handle(process, memory, step["handle"])
                if process == 1:
                    self.created_by_second.append(memory)
            case "release":
                del self.handles[step["handle"]]
            case "export":
                self.fds[step["fd"]] = Descriptor(process, self.handles[step["handle"]].memory)
            case "send":
                self.fds[step["copy"]] = Descriptor(1 - process, self.fds[step["fd"]].memory)
            case "close":
                del self.fds[step["fd"]]
            case "import":
                memory = self.fds[step["fd"]].memory
                self.handles[step["handle"]] = Handle(process, memory, step["handle"], imported=True)
            case "exit":
                self._exit()
            case "map" | "unmap" | "set_access" | "retain" | "write":
                self._apply_to_range(step, self.reservations[step["reservation"]])

    def _apply_to_range(self, step: Step, reservation: Reservation) -> None:
        at = step["at"]
        if step["op"] == "map":
            insort(reservation.mappings, Mapping(at, self.handles[step["handle"]]), key=_AT)
        elif step["op"] == "retain":
            if "handle" in step:  # otherwise the value is only looked at
                self.handles[step["handle"]] = reservation.within(int(at), 1)[0].handle
        elif step["op"] == "unmap":
            (mapping,) = reservation.within(at, step["chunks"])
            reservation.mappings.remove(mapping)
            reservation.former.append(mapping)
        elif step["op"] == "set_access":
            for mapping in reservation.within(at, step["chunks"]):
                mapping.access[step.get("card", 0)] = step["access"]
        else:
            for offset in range(step["chunks"]):
                memory, index = reservation.place_of(at + offset)
                memory.patterns[index] = step["pattern"] + offset

    def _exit(self) -> None:
        """The second process ends without tidying up. What the first still refers to lives on."""
        for table in (self.reservations, self.handles, self.fds):
            for name in [name for name, thing in table.items() if thing.process == 1]:
                del table[name]
        for memory in self.created_by_second:
            memory.outlived_creator = True
