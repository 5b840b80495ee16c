"""The situations that sequences must reach, told from the model as it stands before a step."""

from collections.abc import Iterator

from gpucts_reference.vmm import Memory, Model, Reservation, Step

BY_FEATURE = {
    "mappings": (
        *("granularity", "reserve", "address_free", "create", "release", "properties", "get_access"),
        *("map", "unmap", "read by copy", "write by copy", "set none", "set read", "set read-write"),
        *("aligned reservation", "reservation after another", "growth", "adjacent unequal sizes", "remap"),
        *("alias", "unmap leaving a hole", "release while mapped", "access over several mappings"),
        *("access over part of a run", "transfer across mappings", "beyond 4 GiB"),
    ),
    "threads": ("call from another thread",),
    "large models": ("hundreds of adjacent mappings",),
    "revisits": ("hint inside a reservation",),
    "refused copies": ("trespass", "trespass on an import", "trespass on a hole"),
    "retain": ("retain", "retain at an interior address", "retain after release"),
    "fd sharing": (
        *("export", "import", "close", "send to the first process", "send to the second process", "exit"),
        *("imported twice", "import after release", "import after the exporter's exit", "map after close"),
    ),
    "kernels": ("read by kernel", "write by kernel"),
    "peer access": ("peer access",),
}


def reached(model: Model, step: Step, earlier: list[Step], chunk: int) -> Iterator[str]:
    match step:
        case {"by": by, "op": op}:
            yield f"{op} by {by}"
        case {"access": access}:
            yield f"set {access}"
        case {"op": "send"}:
            yield f"send to the {'first' if step['process'] else 'second'} process"
        case _:
            yield step["op"]
    if "at" in step:
        yield from _in_reservation(model.reservations[step["reservation"]], step)
    holds = {
        "aligned reservation": "alignment" in step,
        "reservation after another": "after" in step,
        "hint inside a reservation": step.get("back"),
        "peer access": "card" in step,
        "call from another thread": step.get("thread"),
        "beyond 4 GiB": step.get("at", 0) * chunk >= 2**32,
    }
    if step["op"] == "import":
        memory = model.fds[step["fd"]].memory
        holds["imported twice"] = any(s["op"] == "import" and s["fd"] == step["fd"] for s in earlier)
        holds["import after release"] = not _mapped(model, memory) and not _held(model, memory)
        holds["import after the exporter's exit"] = memory.outlived_creator
    elif step["op"] == "retain":
        mapping = model.reservations[step["reservation"]].within(int(step["at"]), 1)[0]
        holds["retain at an interior address"] = step["at"] > mapping.at
        holds["retain after release"] = not _held(model, mapping.handle.memory)
    elif step["op"] == "release":
        holds["release while mapped"] = _mapped(model, model.handles[step["handle"]].memory)
    elif step["op"] == "map":
        handle = model.handles[step["handle"]]
        holds["alias"] = _mapped(model, handle.memory)
        holds["map after close"] = handle.imported and all(
            f.memory is not handle.memory for f in model.fds.values()
        )
    yield from (regime for regime, met in holds.items() if met)


def _in_reservation(reservation: Reservation, step: Step) -> Iterator[str]:
    op, at, chunks = step["op"], step["at"], step.get("chunks", 0)
    before, after = reservation.mapping_at(at - 1), reservation.mapping_at(at + chunks)
    several = len(reservation.within(at, chunks)) > 1
    trespassed = op == "trespass" and reservation.mapping_at(at)
    holds = {
        "hundreds of adjacent mappings": op == "set_access" and len(reservation.within(at, chunks)) >= 200,
        "trespass on an import": trespassed and trespassed.handle.imported,
        "trespass on a hole": trespassed is None,
        "growth": op == "map" and before and not after,
        "adjacent unequal sizes": op == "map" and any(m and m.chunks != chunks for m in (before, after)),
        "remap": op == "map" and any(former.at == at for former in reservation.former),
        "unmap leaving a hole": op == "unmap" and before and after,
        "access over several mappings": op == "set_access" and several,
        "access over part of a run": op == "set_access" and before and after,
        "transfer across mappings": op in ("read", "write") and several,
    }
    return (regime for regime, met in holds.items() if met)


def _mapped(model: Model, memory: Memory) -> bool:
    return any(mapping.handle.memory is memory for _, mapping in model.mappings())


def _held(model: Model, memory: Memory) -> bool:
    return any(handle.memory is memory for handle in model.handles.values())
