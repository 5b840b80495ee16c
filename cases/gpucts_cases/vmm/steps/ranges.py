"""Steps on address ranges: reserving, mapping and access."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from gpucts_cases.kits.steps.step import Between, Creates, Uses
from gpucts_cases.vmm.steps.base import (
    RESULT,
    AtAddress,
    Chunks,
    Count,
    LiveHandle,
    LiveReservation,
    VmmStep,
    address_in,
    goals_met,
    in_bytes,
)
from gpucts_reference.vmm.contract import Kind, Violation, misuse, unless_mapped, unless_whole_mappings
from gpucts_reference.vmm.model import BY_POSITION, Effects, Mapping, Model, Reservation

BAD_SIZE = misuse("the size is no positive multiple of the granularity")
Access = Literal["none", "read", "read-write"]
_FLAGS = {"none": "NO_ACCESS", "read": "READ", "read-write": "READ_WRITE"}
_LARGEST_CUT = 5


@dataclass(frozen=True, kw_only=True)
class Reserve(VmmStep):
    """Reserves an address range, perhaps with an alignment or a hint at the end of another reservation."""

    reservation: Annotated[str, Creates("reservations")]
    chunks: Count
    alignment: Annotated[int, Between(0, 2**40)] = 0
    after: Annotated[str | None, Uses("reservations")] = None
    back: Count = 0
    """The hint lies this many chunks before the end of `after`."""

    def apply(self, model: Model) -> Effects:
        model.reservations[self.reservation] = Reservation(self.process, self.chunks)
        return Effects(new_reservation=self.reservation, alignment=self.alignment or 1)

    def code(self, model: Model) -> Iterator[str]:
        arguments = [in_bytes(self.chunks)]
        if self.alignment:
            arguments.append(f"alignment={self.alignment}")
        if self.after is not None:
            at = model.reservations[self.after].chunks - self.back
            hint = address_in(self.after, at) if at >= 0 else f"max(0, {address_in(self.after, at)})"
            # CUDA rejects a hint that is not aligned.
            arguments.append(f"hint=({hint}) & -{self.alignment}" if self.alignment else f"hint={hint}")
        yield f"{self.result()} = driver.reserve({', '.join(arguments)})"

    def result(self) -> str:
        return f"reservations[{self.reservation!r}]"

    def violation(self, model: Model) -> Violation | None:
        if not self.chunks:
            return BAD_SIZE
        return misuse("the alignment is no power of two") if self.alignment.bit_count() > 1 else None

    def goals(self, model: Model) -> Iterator[str]:
        return goals_met(
            {
                self.op: True,
                "aligned reservation": self.alignment,
                "reservation after another": self.after is not None,
                "hint inside a reservation": self.back,
            }
        )


@dataclass(frozen=True, kw_only=True)
class AddressFree(VmmStep):
    """Frees a reservation."""

    reservation: LiveReservation
    chunks: Count

    def apply(self, model: Model) -> Effects:
        del model.reservations[self.reservation]
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        yield f"driver.address_free({self.arguments})"

    @property
    def arguments(self) -> str:
        return f"{address_in(self.reservation, 0)}, {in_bytes(self.chunks)}"

    def violation(self, model: Model) -> Violation | None:
        reservation = model.reservations[self.reservation]
        if reservation.mappings:
            return misuse("the reservation has live mappings")
        return misuse("the size is not the reserved one") if self.chunks != reservation.chunks else None


@dataclass(frozen=True, kw_only=True)
class _OnRange(AtAddress):
    chunks: Chunks

    def neighbours(self, model: Model) -> tuple[Mapping | None, Mapping | None]:
        reservation = self.reserved(model)
        return reservation.mapping_at(self.at - 1), reservation.mapping_at(self.at + self.chunks)


@dataclass(frozen=True, kw_only=True)
class Map(_OnRange):
    """Maps all of a handle's memory into a reservation, with no access yet."""

    handle: LiveHandle
    offset: Count = 0

    def apply(self, model: Model) -> Effects:
        insort(
            self.reserved(model).mappings, Mapping(int(self.at), model.handles[self.handle]), key=BY_POSITION
        )
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        offset = f", offset={in_bytes(self.offset)}" if self.offset else ""
        yield f"driver.map({self.address}, {in_bytes(self.chunks)}, handles[{self.handle!r}]{offset})"

    def violation(self, model: Model) -> Violation | None:
        reservation = self.reserved(model)
        if self.at % 1:
            return misuse("the address is no multiple of the granularity")
        if self.offset or self.chunks != model.handles[self.handle].memory.chunks:
            return misuse("the range is not the whole of the memory")
        if self.at < 0 or self.at + self.chunks > reservation.chunks:
            return misuse("the range leaves the reservation")
        return misuse("the range is mapped already") if reservation.within(self.at, self.chunks) else None

    def goals(self, model: Model) -> Iterator[str]:
        (before, after), handle = self.neighbours(model), model.handles[self.handle]
        return goals_met(
            {
                self.op: True,
                "growth": before and not after,
                "adjacent unequal sizes": any(
                    each and each.chunks != self.chunks for each in (before, after)
                ),
                "remap": any(former.at == self.at for former in self.reserved(model).former),
                "alias": model.is_mapped(handle.memory),
                "map after close": handle.imported and not model.has_fd(handle.memory),
            }
        )


@dataclass(frozen=True, kw_only=True)
class Unmap(_OnRange):
    """Removes one mapping."""

    def apply(self, model: Model) -> Effects:
        reservation = self.reserved(model)
        for mapping in reservation.within(self.at, self.chunks):
            reservation.mappings.remove(mapping)
            reservation.former.append(mapping)
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        yield f"driver.unmap({self.address}, {in_bytes(self.chunks)})"

    def violation(self, model: Model) -> Violation | None:
        if violation := unless_whole_mappings(self.reserved(model), self.at, self.chunks):
            return violation
        if len(self.reserved(model).within(self.at, self.chunks)) > 1:
            return Violation(Kind.UNSPECIFIED, "the range holds several mappings")
        return None

    def goals(self, model: Model) -> Iterator[str]:
        return goals_met({self.op: True, "unmap leaving a hole": all(self.neighbours(model))})


@dataclass(frozen=True, kw_only=True)
class SetAccess(_OnRange):
    """Sets a GPU's access to a run of whole mappings."""

    may_go_on_after_error = True

    access: Access
    peer: bool = False
    """For the next GPU, not the one under test."""

    def apply(self, model: Model) -> Effects:
        for mapping in self.reserved(model).within(self.at, self.chunks):
            mapping.access[self.peer] = self.access
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        gpu = ", peer_gpu" if self.peer else ""
        yield f"driver.set_access({self.address}, {in_bytes(self.chunks)}, {_FLAGS[self.access]}{gpu})"

    def violation(self, model: Model) -> Violation | None:
        return unless_whole_mappings(self.reserved(model), self.at, self.chunks)

    def needs(self) -> Iterator[str]:
        if self.peer:
            yield "peer access"

    def simpler(self) -> Iterator["SetAccess"]:
        yield from super().simpler()
        for at, chunks in narrower_ranges(int(self.at), int(self.chunks)):
            yield replace(self, at=at, chunks=chunks)

    def goals(self, model: Model) -> Iterator[str]:
        mappings = len(self.reserved(model).within(self.at, self.chunks))
        return goals_met(
            {
                f"set {self.access}": True,
                "peer access": self.peer,
                "access over several mappings": mappings > 1,
                "hundreds of adjacent mappings": mappings >= 200,
                "access over part of a run": all(self.neighbours(model)),
            }
        )


@dataclass(frozen=True, kw_only=True)
class GetAccess(AtAddress):
    """Asks for the access at a mapped address."""

    def apply(self, model: Model) -> Effects:
        mapping = self.reserved(model).mapping_at(self.at)
        return Effects(access=mapping.access[0] if mapping else None)

    def code(self, model: Model) -> Iterator[str]:
        yield f"{RESULT} = access_at(driver, {self.address})"

    def result(self) -> str:
        return RESULT

    def violation(self, model: Model) -> Violation | None:
        return unless_mapped(self.reserved(model), int(self.at), 1, Kind.MISUSE)


def narrower_ranges(at: int, chunks: int) -> Iterator[tuple[int, int]]:
    """For shrinking. Once a range no longer covers some mapping, that mapping can go next."""
    for cut in range(min(chunks - 1, _LARGEST_CUT), 0, -1):
        yield at, chunks - cut
        yield at + cut, chunks - cut
