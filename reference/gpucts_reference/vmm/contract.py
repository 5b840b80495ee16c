"""What cuda.h says about a step that it does not allow.

Run records name unspecified behaviour by these reasons, so their wording must not change.
"""

from enum import Enum
from typing import NamedTuple

from gpucts_reference.vmm.model import Reservation


class Kind(Enum):
    FORBIDDEN = "the driver must deny it"
    MISUSE = "the caller must not do it, and the outcome is not stated"
    UNSPECIFIED = "the outcome is unspecified"
    MEANINGLESS = "it checks nothing"


class Violation(NamedTuple):
    kind: Kind
    reason: str


def misuse(reason: str) -> Violation:
    return Violation(Kind.MISUSE, reason)


def unless_mapped(reservation: Reservation, at: float, chunks: float, kind: Kind) -> Violation | None:
    mappings = reservation.within(at, chunks)
    covered = sum(min(mapping.end, at + chunks) - max(mapping.at, at) for mapping in mappings)
    return None if mappings and covered >= chunks else Violation(kind, "the range is not fully mapped")


def unless_whole_mappings(reservation: Reservation, at: float, chunks: float) -> Violation | None:
    if violation := unless_mapped(reservation, at, chunks, Kind.MISUSE):
        return violation
    mappings = reservation.within(at, chunks)
    if (mappings[0].at, mappings[-1].end) != (at, at + chunks):
        return misuse("the range holds part of a mapping")
    return None


def unless_granted(reservation: Reservation, at: int, chunks: int, to: str, peer: bool) -> Violation | None:
    """`to` is "read" or "write"."""
    if violation := unless_mapped(reservation, at, chunks, Kind.FORBIDDEN):
        return violation
    enough = ("read-write",) if to == "write" else ("read", "read-write")
    if any(mapping.access[peer] not in enough for mapping in reservation.within(at, chunks)):
        return Violation(Kind.FORBIDDEN, f"access to {to} was not granted")
    return None
