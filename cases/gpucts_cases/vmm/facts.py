"""What the regions of known defects can ask."""

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.driver import ACCESS
from gpucts_cases.kits.worker.counters import FDS
from gpucts_cases.vmm.calls import steps_of
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.base import AtAddress
from gpucts_cases.vmm.steps.contents import Transfer
from gpucts_cases.vmm.steps.handles import Create, Retain
from gpucts_cases.vmm.steps.ranges import AddressFree, Reserve
from gpucts_cases.vmm.steps.sharing import Import
from gpucts_reference.vmm.model import Model

FACTS = {
    "retains": Fact(bool, "the sequence keeps, and in the end releases, a handle from Retain"),
    "imports": Fact(bool, "the sequence has an import"),
    "reuses_addresses": Fact(bool, "a repeat, or another thread, may at once reserve a range that it frees"),
    "keeps_reservations": Fact(bool, "each round gives its memory back, and leaves its ranges reserved"),
    "frees_mapped": Fact(bool, "each round tries to free a reservation that still has mappings"),
    "op": Fact(str, "the step at which the result is wrong"),
    "hinted_chunks": Fact(float, "the size of that step's new reservation, if it gives a hint"),
    "unequal_sizes": Fact(bool, "that step's reservation holds mappings of different sizes"),
    "all_mappings": Fact(bool, "that step's range is as large as all of those mappings together"),
    "by": Fact(str, "how that step reads or writes: copy or kernel"),
    "mapped": Fact(bool, "that step's address is mapped"),
    "granted": Fact(str, "the access there, or the least in a read or write: none, read or read-write"),
    "share_of_imports": Fact(float, "a leak, divided by the bytes (for fds, the handles) imported"),
    "share_of_created": Fact(float, "a leak of memory, divided by the bytes created"),
}


def of_call(call: Call) -> Facts:
    steps = steps_of(call)
    valid = [step for step in steps if not step.invalid]
    return {
        "retains": any(isinstance(step, Retain) and step.handle is not None for step in valid),
        "imports": any(isinstance(step, Import) for step in valid),
        "reuses_addresses": "reuse" in call or "concurrent_threads" in call,
        "keeps_reservations": call.get("keeps_reservations", False),
        "frees_mapped": "gauges" in call and _frees_mapped(steps),
    }


def _frees_mapped(steps: list[VmmStep]) -> bool:
    frees = [step for step in steps if step.invalid and isinstance(step, AddressFree)]
    model = Model()
    for step in steps if frees else ():
        step.take(model)
    return any(model.reservations[step.reservation].mappings for step in frees)


def of_step(model: Model, step: VmmStep) -> Facts:
    """The model is as it was before the step."""
    if isinstance(step, Reserve) and step.after is not None:
        return {"op": step.op, "hinted_chunks": step.chunks}
    if not isinstance(step, AtAddress):
        return {"op": step.op}
    reservation, transfer = step.reserved(model), step if isinstance(step, Transfer) else None
    sizes, mapping = [each.chunks for each in reservation.mappings], reservation.mapping_at(step.at)
    within = reservation.within(step.at, step.length) if mapping and transfer else [mapping]
    rights = {each.access[getattr(step, "peer", False)] for each in within if each}
    return {
        "op": step.op,
        "unequal_sizes": len(set(sizes)) > 1,
        "all_mappings": getattr(step, "chunks", None) == sum(sizes),
        "by": transfer.by if transfer else None,
        "mapped": bool(mapping),
        "granted": min(rights, key=ACCESS.__getitem__, default=None),
    }


def of_leak(call: Call, chunk: int, counter: str, loss_per_round: float) -> Facts:
    model, imported = Model(), 0
    for step in steps_of(call):
        step.take(model)
        if isinstance(step, Import) and not step.invalid:
            imported += 1 if counter == FDS else model.handles[step.handle].memory.chunks * chunk
    totals = {"share_of_imports": imported, "share_of_created": chunk * chunks_created(steps_of(call))}
    return {name: loss_per_round / total for name, total in totals.items() if total}


def chunks_created(steps: list[VmmStep]) -> int:
    return int(sum(step.chunks for step in steps if isinstance(step, Create) and not step.invalid))
