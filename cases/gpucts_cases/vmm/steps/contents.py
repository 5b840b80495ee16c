"""Steps that read and write mapped memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeVar

from gpucts_cases.kits.steps.step import Between
from gpucts_cases.vmm.steps.base import RESULT, AtAddress, Count, address_in, goals_met, in_bytes
from gpucts_cases.vmm.steps.ranges import narrower_ranges
from gpucts_cases.vmm.worker.patterns import PAGE, PATTERNS
from gpucts_reference.vmm.contract import Kind, Violation, unless_granted
from gpucts_reference.vmm.model import Effects, Model

Self = TypeVar("Self", bound="_Transfer")
Means = Literal["copy", "kernel"]
Direction = Literal["read", "write"]


@dataclass(frozen=True, kw_only=True)
class _Transfer(AtAddress):
    at: Count
    chunks: Annotated[int, Between(1, 256)]
    by: Means
    peer: bool = False
    """The next GPU does it, not the one under test."""
    cut: Annotated[int, Between(0, PAGE - 1)] = 0
    """Splits the copy this many bytes from its start, and on either side of its first chunk's end."""
    first_page_only: bool = False
    """Moves one page, and checks no contents. Whole chunks would take most of a leak check's time."""

    def __post_init__(self) -> None:
        if self.cut and self.by != "copy":
            raise ValueError("only a copy can be cut")

    @property
    def positions(self) -> range:
        return range(self.at, self.at + self.chunks)

    def code(self, model: Model) -> Iterator[str]:
        means = "driver" if self.by == "copy" else "kernel"
        if self.peer:
            yield "peer_driver.make_current()"
            yield self.transfer_line(f"peer_{means}")
            yield "driver.make_current()"
        else:
            yield self.transfer_line(means)

    def transfer_line(self, means: str) -> str:
        raise NotImplementedError

    def violation(self, model: Model) -> Violation | None:
        return unless_granted(self.reserved(model), self.at, self.chunks, self.op, self.peer)

    def needs(self) -> Iterator[str]:
        if self.by == "kernel":
            yield "kernels"
        if self.peer:
            yield "peer access"

    def in_leak_rounds(self: Self) -> Self:
        return replace(self, first_page_only=True)

    def simpler(self: Self) -> Iterator[Self]:
        yield from super().simpler()
        for at, chunks in narrower_ranges(self.at, self.chunks):
            yield replace(self, at=at, chunks=chunks)

    def goals(self, model: Model) -> Iterator[str]:
        several = len(self.reserved(model).within(self.at, self.chunks)) > 1
        return goals_met(
            {f"{self.op} by {self.by}": True, "peer access": self.peer, "transfer across mappings": several}
        )


Transfer = _Transfer


@dataclass(frozen=True, kw_only=True)
class Read(_Transfer):
    """Reads whole chunks, by a copy or a kernel, and compares them with what was last written."""

    def apply(self, model: Model) -> Effects:
        if self.first_page_only:
            return Effects()
        return Effects(patterns=[*map(self.reserved(model).pattern_at, self.positions)])

    def transfer_line(self, means: str) -> str:
        if self.first_page_only:
            return f"{means}.read({self.address}, {PAGE})"
        if self.cut:
            data = f"read_in_pieces({means}, {self.address}, {in_bytes(self.chunks)}, chunk, cut={self.cut})"
        else:
            data = f"{means}.read({self.address}, {in_bytes(self.chunks)})"
        return f"{RESULT} = patterns_in({data}, chunk)"

    def result(self) -> str | None:
        return None if self.first_page_only else RESULT

    def violation(self, model: Model) -> Violation | None:
        if violation := super().violation(model):
            return violation
        if None in map(self.reserved(model).pattern_at, self.positions):
            return Violation(Kind.UNSPECIFIED, "the range was never written")
        return None


@dataclass(frozen=True, kw_only=True)
class Write(_Transfer):
    """Fills whole chunks, by a copy or a kernel, with the numbered patterns from `pattern` upwards."""

    pattern: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pattern + self.chunks > PATTERNS:
            raise ValueError(f"there are only {PATTERNS} patterns")

    def apply(self, model: Model) -> Effects:
        for number, position in enumerate(self.positions, self.pattern):
            memory, index = self.reserved(model).place_of(position)
            if self.first_page_only:
                memory.patterns.pop(index, None)
            else:
                memory.patterns[index] = number
        return Effects()

    def transfer_line(self, means: str) -> str:
        if self.first_page_only:
            return f"{means}.write({self.address}, bytes({PAGE}))"
        data = f"pattern_bytes({self.pattern}, {self.chunks}, chunk)"
        if self.cut:
            return f"write_in_pieces({means}, {self.address}, {data}, chunk, cut={self.cut})"
        return f"{means}.write({self.address}, {data})"

    def violation(self, model: Model) -> Violation | None:
        if violation := super().violation(model):
            return violation
        if len({*map(self.reserved(model).place_of, self.positions)}) < self.chunks:
            return Violation(Kind.UNSPECIFIED, "the range holds a chunk and its alias")
        return None


@dataclass(frozen=True, kw_only=True)
class ExpectAccessDenied(AtAddress):
    """Tries copies to or from a chunk that has no such access, which must all fail and change nothing."""

    at: Count
    to: Direction

    def apply(self, model: Model) -> Effects:
        return Effects(must_be_denied=True)

    def code(self, model: Model) -> Iterator[str]:
        writable = ", ".join(self._writable_chunks_nearby(model))
        yield f"{RESULT} = copies_are_denied(driver, {self.address}, chunk, {self.to!r}, [{writable}])"

    def _writable_chunks_nearby(self, model: Model) -> Iterator[str]:
        """At either end of the reservation, the neighbour may be an end of another one."""
        own = self.reserved(model)
        for name, other in model.reservations.items():
            if other is own:
                positions = {self.at - 1, self.at + 1}
            elif other.process == self.process and self.at in (0, own.chunks - 1):
                positions = {0, other.chunks - 1}
            else:
                continue
            yield from (address_in(name, at) for at in sorted(positions) if other.is_writable(at))

    def result(self) -> str:
        return RESULT

    def violation(self, model: Model) -> Violation | None:
        reservation = self.reserved(model)
        if self.at < reservation.chunks and unless_granted(reservation, self.at, 1, self.to, peer=False):
            return None
        return Violation(Kind.MEANINGLESS, "nothing forbids this copy")

    def needs(self) -> Iterator[str]:
        yield "refused copies"

    def goals(self, model: Model) -> Iterator[str]:
        mapping = self.reserved(model).mapping_at(self.at)
        return goals_met(
            {
                self.op: True,
                "access denied to an import": mapping and mapping.handle.imported,
                "access denied to a hole": not mapping,
            }
        )
