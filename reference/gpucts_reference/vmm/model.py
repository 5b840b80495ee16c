"""What exists after each step, according to cuda.h.

Positions and sizes count chunks. A chunk is a multiple of the driver's granularity.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

BY_POSITION = attrgetter("at")


@dataclass(eq=False)
class Memory:
    chunks: int
    shareable: bool
    patterns: dict[int, int] = field(default_factory=dict)
    """The number of the pattern in each chunk. Before its first write, a chunk's contents are unspecified."""
    outlived_creator: bool = False


@dataclass(eq=False)
class Handle:
    """One reference to memory, which needs its own Release."""

    process: int
    memory: Memory
    origin: str
    """The name under which Create or Import returned this value. Retain returns it again."""
    imported: bool = False


@dataclass(eq=False)
class Descriptor:
    process: int
    memory: Memory
    was_imported: bool = False


@dataclass(eq=False)
class Mapping:
    at: int
    handle: Handle
    access: list[str] = field(default_factory=lambda: ["none", "none"])
    """For the GPU under test, and for its peer."""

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
    """Those that were unmapped."""

    def within(self, at: float, chunks: float) -> list[Mapping]:
        """Returns the mappings that overlap a range."""
        first = max(bisect_left(self.mappings, at, key=BY_POSITION) - 1, 0)
        nearby = self.mappings[first : bisect_left(self.mappings, at + chunks, key=BY_POSITION)]
        return [mapping for mapping in nearby if at < mapping.end]

    def mapping_at(self, at: float) -> Mapping | None:
        index = bisect_left(self.mappings, at // 1 + 1, key=BY_POSITION) - 1
        return self.mappings[index] if index >= 0 and at < self.mappings[index].end else None

    def place_of(self, chunk: int) -> tuple[Memory, int]:
        """Returns the memory behind a mapped chunk, and which of its chunks that is."""
        (mapping,) = self.within(chunk, 1)
        return mapping.handle.memory, chunk - mapping.at

    def pattern_at(self, chunk: int) -> int | None:
        memory, index = self.place_of(chunk)
        return memory.patterns.get(index)

    def is_writable(self, chunk: int) -> bool:
        mapping = self.mapping_at(chunk)
        return mapping is not None and mapping.access[0] == "read-write"


@dataclass
class Model:
    """The two processes share these tables, so a name is never used in both."""

    reservations: dict[str, Reservation] = field(default_factory=dict)
    handles: dict[str, Handle] = field(default_factory=dict)
    fds: dict[str, Descriptor] = field(default_factory=dict)
    created_by_second: list[Memory] = field(default_factory=list)

    def mappings(self) -> Iterator[tuple[str, Mapping]]:
        """Yields every mapping, with the name of its reservation."""
        for name, reservation in self.reservations.items():
            for mapping in reservation.mappings:
                yield name, mapping

    def is_mapped(self, memory: Memory) -> bool:
        return any(
            mapping.handle.memory is memory
            for each in self.reservations.values()
            for mapping in each.mappings
        )

    def has_handle(self, memory: Memory) -> bool:
        return any(handle.memory is memory for handle in self.handles.values())

    def has_fd(self, memory: Memory) -> bool:
        return any(fd.memory is memory for fd in self.fds.values())


@dataclass(kw_only=True)
class Effects:
    """What a step's result must be. A checker looks at the result only if its field is set."""

    new_reservation: str | None = None
    """The result is its address."""
    alignment: int = 1
    new_handle: str | None = None
    new_fd: str | None = None
    retained: Handle | None = None
    """The result is the value that this handle has."""
    retained_as: str | None = None
    properties_of: Handle | None = None
    access: str | None = None
    patterns: list[int | None] | None = None
    """What a read must find. None stands for a chunk that a failed SetAccess kept from being written."""
    gives_granularities: bool = False
    must_be_denied: bool = False
    """The result says whether every copy failed."""
    reports_clash: bool = False
    """The result describes a new handle or address that was still in use, or is empty."""
