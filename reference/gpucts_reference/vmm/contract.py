"""Which steps cuda.h allows, and what kind of statement it makes about the others."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

from gpucts_reference.vmm import Model, Reservation, Step


class Kind(Enum):
    FORBIDDEN = "promised to be refused"
    MISUSE = "required of the caller, outcome not stated"
    UNSPECIFIED = "unspecified"
    MEANINGLESS = "a step on something that its process does not have"


class Objection(NamedTuple):
    kind: Kind
    reason: str


MAKES = {
    "reserve": "reservation",
    "create": "handle",
    "import": "handle",
    "retain": "handle",
    "export": "fd",
    "send": "copy",
}
"""The key under which a step names the thing it makes."""


def objection(model: Model, step: Step) -> Objection | None:
    """None if the step must succeed in this state."""
    if not _names_fit(model, step):
        return Objection(Kind.MEANINGLESS, "an unknown or reused name")
    if reason := _misuse(model, step):
        return Objection(Kind.MISUSE, reason)
    if step["op"] == "trespass":
        copy = _range_objection(
            model.reservations[step["reservation"]], step | {"op": step["to"], "chunks": 1}
        )
        inside = step["at"] < model.reservations[step["reservation"]].chunks
        forbidden = inside and copy and copy.kind is Kind.FORBIDDEN
        return None if forbidden else Objection(Kind.MEANINGLESS, "nothing forbids this copy")
    if "at" in step and step["op"] != "map":
        return _range_objection(model.reservations[step["reservation"]], step)
    return None


def allowed_steps(steps: Iterable[Step], model: Model | None = None) -> list[Step]:
    """The steps that remain allowed when the others are left out. `model` is taken through them."""
    model = model or Model()
    kept = []
    for step in steps:
        if objection(model, step) is None:
            model.apply(step)
            kept.append(step)
    return kept


def _names_fit(model: Model, step: Step) -> bool:
    tables: dict[str, dict[str, Any]] = {
        "reservation": model.reservations,
        "after": model.reservations,
        "handle": model.handles,
        "fd": model.fds,
        "copy": model.fds,
    }
    for key in tables.keys() & step.keys():
        thing = tables[key].get(step[key])
        if key == MAKES.get(step["op"]):
            if thing is not None:
                return False
        elif thing is None or thing.process != step["process"]:
            return False
    return bool(step["op"] != "exit" or step["process"] == 1)


def _misuse(model: Model, step: Step) -> str | None:
    match step["op"]:
        case "reserve" | "create" if step["chunks"] % 1 or step["chunks"] <= 0:
            return "the size is no positive multiple of the granularity"
        case "reserve" if step.get("alignment", 0).bit_count() > 1:
            return "the alignment is no power of two"
        case "address_free" if model.reservations[step["reservation"]].mappings:
            return "the reservation has live mappings"
        case "address_free" if step["chunks"] != model.reservations[step["reservation"]].chunks:
            return "the size is not the reserved one"
        case "export" if model.handles[step["handle"]].imported:
            return "the handle was imported"
        case "export" if not model.handles[step["handle"]].memory.shareable:
            return "the memory was not created shareable"
        case "import" if "instead" in step:
            return "the fd is no exported one"
        case "map":
            reservation, at, chunks = model.reservations[step["reservation"]], step["at"], step["chunks"]
            if at % 1:
                return "the address is no multiple of the granularity"
            if step.get("offset") or chunks != model.handles[step["handle"]].memory.chunks:
                return "the range is not the whole of the memory"
            if at < 0 or at + chunks > reservation.chunks:
                return "the range leaves the reservation"
            if reservation.within(at, chunks):
                return "the range is mapped already"
    return None


def _range_objection(reservation: Reservation, step: Step) -> Objection | None:
    op, card = step["op"], step.get("card", 0)
    at, chunks = (step["at"], step["chunks"]) if "chunks" in step else (int(step["at"]), 1)
    mappings = reservation.within(at, chunks)
    covered = sum(min(mapping.end, at + chunks) - max(mapping.at, at) for mapping in mappings)
    if not mappings or covered < chunks:
        kind = Kind.FORBIDDEN if op in ("read", "write", "retain") else Kind.MISUSE
        return Objection(kind, "the range is not fully mapped")
    if op in ("read", "write"):
        enough = ("read-write",) if op == "write" else ("read", "read-write")
        if any(mapping.access[card] not in enough for mapping in mappings):
            return Objection(Kind.FORBIDDEN, f"access to {op} was not granted")
    if op == "read" and None in map(reservation.pattern_at, range(at, at + chunks)):
        return Objection(Kind.UNSPECIFIED, "the range was never written")
    if op == "write" and len({reservation.place_of(chunk) for chunk in range(at, at + chunks)}) < chunks:
        return Objection(Kind.UNSPECIFIED, "the range holds a chunk and its alias")
    if op in ("unmap", "set_access") and (mappings[0].at, mappings[-1].end) != (at, at + chunks):
        return Objection(Kind.MISUSE, "the range holds part of a mapping")
    if op == "unmap" and len(mappings) > 1:
        return Objection(Kind.UNSPECIFIED, "the range holds several mappings")
    return None
