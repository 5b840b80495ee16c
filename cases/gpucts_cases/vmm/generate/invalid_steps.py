"""Programs that end in steps which cuda.h does not allow."""

from dataclasses import replace

from gpucts.host import Call
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.contents import Means, Read, Write
from gpucts_cases.vmm.steps.handles import Create
from gpucts_cases.vmm.steps.ranges import AddressFree, Map, SetAccess, Unmap
from gpucts_cases.vmm.steps.sharing import Exit, Export, Import


def as_invalid(step: VmmStep) -> VmmStep:
    return replace(step, process=1, invalid=True)


def _ending_with(s: Builder, step: VmmStep) -> Call:
    return s.call(as_invalid(step), Exit())


def setup(sharing: bool) -> Builder:
    """r0 has eight chunks: h1 at 0 and 1, h2 at 2 and 3, then a hole. h3 has two chunks, and r4 is empty."""
    s = Builder()
    r = s.reserve(8, process=1)
    first = s.filled(r, 0, 2, shareable=sharing)
    s.filled(r, 2, 2)
    s.create(2, process=1)
    s.reserve(2, process=1)
    if sharing:
        s.import_(s.export(first))  # f5, h6
    return s


def after_setup(step: VmmStep, sharing: bool = False) -> Call:
    return _ending_with(setup(sharing), step)


MISUSE: dict[str, VmmStep] = {
    "create_unaligned": Create(handle="new", chunks=0.5, shareable=False),
    "create_nothing": Create(handle="new", chunks=0, shareable=False),
    "map_unaligned": Map(reservation="r0", at=4.5, chunks=2, handle="h3"),
    "map_at_offset": Map(reservation="r0", at=4, chunks=1, handle="h3", offset=1),
    "map_less": Map(reservation="r0", at=4, chunks=1, handle="h3"),
    "map_more": Map(reservation="r0", at=4, chunks=3, handle="h3"),
    "map_over_mapping": Map(reservation="r0", at=2, chunks=2, handle="h3"),
    "map_past_end": Map(reservation="r0", at=7, chunks=2, handle="h3"),
    "unmap_half": Unmap(reservation="r0", at=0, chunks=1),
    "unmap_hole": Unmap(reservation="r0", at=5, chunks=2),
    "access_half": SetAccess(reservation="r0", at=0, chunks=1, access="read"),
    "access_over_hole": SetAccess(reservation="r0", at=2, chunks=3, access="read"),
    "free_while_mapped": AddressFree(reservation="r0", chunks=8),
    "free_wrong_size": AddressFree(reservation="r4", chunks=1),
}
MISUSE_OF_FDS: dict[str, VmmStep] = {
    "export_unshareable": Export(handle="h3", fd="new"),
    "export_imported": Export(handle="h6", fd="new"),
    "import_closed": Import(handle="new", instead="closed"),
    "import_ordinary": Import(handle="new", instead="ordinary"),
}


def rounds_of_misuse(sharing: bool) -> list[Call]:
    named = MISUSE | (MISUSE_OF_FDS if sharing else {})
    named.pop("import_ordinary", None)  # opening the file would be the leak
    # On HIP this one triggers a known defect, so that its program is not run. The others still should be.
    alone = named.pop("free_while_mapped")
    return [setup(sharing).call(*map(as_invalid, steps)) for steps in ([*named.values()], [alone])]


def unmap_of_several() -> Call:
    return after_setup(Unmap(reservation="r0", at=0, chunks=4))


def read_of_new_memory() -> Call:
    s = Builder()
    r = s.reserve(2, process=1)
    s.release(s.filled(r, 0, 2))
    s.unmap(r, 0)
    s.attach(r, 0, s.create(2, process=1))
    return _ending_with(s, Read(reservation=r, at=0, chunks=2, by="copy"))


def forbidden(op: str, state: str, by: Means, watched: bool) -> Call:
    """The access succeeds once, as the control. If `watched`, the first process maps the memory too."""
    s = Builder(by=by)
    r = s.reserve(3, process=1)  # the neighbours are ours too
    handle = s.filled(r, 1, shareable=watched)
    state, inside, _ = state.partition("_inside")  # of a longer range, whose ends stay granted
    at, chunks = (0, 3) if inside else (1, 1)
    if inside:
        s.filled(r, 0)
        s.filled(r, 2)
        s.write(r, at, chunks)
    s.read(r, at, chunks)
    if watched:
        s.attach(s.reserve(1), 0, s.import_(s.send(s.export(handle))), "read")
    if state in ("unmapped", "remapped"):
        s.unmap(r, 1)
        if state == "remapped":
            s.map(r, 1, handle)
    else:
        s.set_access(r, 1, 1, {"read_only": "read", "no_access": "none"}[state])
    if op == "write":
        return _ending_with(s, Write(reservation=r, at=at, chunks=chunks, by=by, pattern=99))
    return _ending_with(s, Read(reservation=r, at=at, chunks=chunks, by=by))
