"""Calls that end in a step which cuda.h does not allow."""

from typing import Any

from gpucts.host import Call
from gpucts_cases.vmm.generate.builder import Builder


def step(op: str, **arguments: Any) -> dict[str, Any]:
    return {"op": op, "process": 1, **arguments}


def on_range(op: str, at: float, chunks: float, **arguments: Any) -> dict[str, Any]:
    return step(op, reservation="r0", at=at, chunks=chunks, **arguments)


def after_setup(last: dict[str, Any], sharing: bool = False) -> Call:
    """r0 has eight chunks: h1 at 0 and 1, h2 at 2 and 3, then a hole. h3 has two chunks, r4 is empty."""
    s = Builder()
    r = s.reserve(8, process=1)
    first = s.filled(r, 0, 2, shareable=sharing)
    s.filled(r, 2, 2)
    s.create(2, process=1)
    s.reserve(2, process=1)
    if sharing:
        s.import_(s.export(first))  # f5, h6
    return s.call(last=last)


MISUSE = {
    "create_unaligned": step("create", handle="new", chunks=0.5, shareable=False),
    "create_nothing": step("create", handle="new", chunks=0, shareable=False),
    "map_unaligned": on_range("map", 4.5, 2, handle="h3"),
    "map_at_offset": on_range("map", 4, 1, handle="h3", offset=1),
    "map_less": on_range("map", 4, 1, handle="h3"),
    "map_more": on_range("map", 4, 3, handle="h3"),
    "map_over_mapping": on_range("map", 2, 2, handle="h3"),
    "map_past_end": on_range("map", 7, 2, handle="h3"),
    "unmap_half": on_range("unmap", 0, 1),
    "unmap_hole": on_range("unmap", 5, 2),
    "access_half": on_range("set_access", 0, 1, access="read"),
    "access_over_hole": on_range("set_access", 2, 3, access="read"),
    "free_while_mapped": step("address_free", reservation="r0", chunks=8),
    "free_wrong_size": step("address_free", reservation="r4", chunks=1),
}
MISUSE_OF_FDS = {
    "export_unshareable": step("export", handle="h3", fd="new"),
    "export_imported": step("export", handle="h6", fd="new"),
    "import_closed": step("import", handle="new", instead="closed"),
    "import_ordinary": step("import", handle="new", instead="ordinary"),
}


def rounds_of_misuse(sharing: bool) -> list[Call]:
    named = MISUSE | (MISUSE_OF_FDS if sharing else {})
    named.pop("import_ordinary", None)  # opening the file would be the leak
    steered = named.pop("free_while_mapped")  # on HIP, where it must not take the rest along
    setup = after_setup({}, sharing)
    del setup["last"]
    return [setup | {"misuse": steps} for steps in (list(named.values()), [steered])]


def read_of_new_memory() -> Call:
    s = Builder()
    r = s.reserve(2, process=1)
    s.release(s.filled(r, 0, 2))
    s.unmap(r, 0)
    s.attach(r, 0, s.create(2, process=1))
    return s.call(last=on_range("read", 0, 2, by="copy"))


def forbidden(op: str, state: str, by: str, watched: bool) -> Call:
    """The access succeeds once, as the control. If `watched`, the first process maps the memory too."""
    s = Builder(by=by)
    r = s.reserve(3, process=1)  # the neighbours are ours too
    handle = s.filled(r, 1, shareable=watched)
    state, inside, _ = state.partition("_inside")  # of a longer range, whose ends stay granted
    place = (0, 3) if inside else (1, 1)
    if inside:
        s.filled(r, 0)
        s.filled(r, 2)
        s.write(r, *place)
    s.read(r, *place)
    if watched:
        s.attach(s.reserve(1), 0, s.import_(s.send(s.export(handle))), "read")
    if state in ("unmapped", "remapped"):
        s.unmap(r, 1)
        if state == "remapped":
            s.map(r, 1, handle)
    else:
        s.set_access(r, 1, 1, {"read_only": "read", "no_access": "none"}[state])
    return s.call(last=on_range(op, *place, by=by, **({"pattern": 99} if op == "write" else {})))
