"""What the regions of known defects can ask."""

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.driver import ACCESS
from gpucts_cases.kits.worker.gauges import FDS
from gpucts_reference.vmm import Model, Step

FACTS = {
    "retains": Fact(bool, "the sequence keeps, and in the end releases, a handle from Retain"),
    "imports": Fact(bool, "the sequence has an import"),
    "reuses_addresses": Fact(bool, "a repeat, or another thread, may at once reserve a range that it frees"),
    "keeps_reservations": Fact(bool, "each round gives its memory back, and leaves its ranges reserved"),
    "frees_mapped": Fact(bool, "each round tries to free a reservation that still has mappings"),
    "op": Fact(str, "the step at which the result is wrong"),
    "unequal_sizes": Fact(bool, "that step's reservation holds mappings of different sizes"),
    "all_mappings": Fact(bool, "that step's range is as large as all of those mappings together"),
    "by": Fact(str, "how that step reads or writes: copy or kernel"),
    "mapped": Fact(bool, "that step's address is mapped"),
    "granted": Fact(str, "the access there, or the least in a read or write: none, read or read-write"),
    "share_of_imports": Fact(float, "a leak, divided by the bytes (for fds, the handles) imported"),
    "share_of_created": Fact(float, "a leak of memory, divided by the bytes created"),
}


def of_call(call: Call) -> Facts:
    ops = {step["op"] for step in call["steps"] if "handle" in step}
    return {
        "retains": "retain" in ops,
        "imports": "import" in ops,
        "reuses_addresses": "reuse" in call or "rivals" in call,
        "keeps_reservations": call.get("keeps_reservations", False),
        "frees_mapped": any(_frees_mapped(call["steps"], step) for step in call.get("misuse", ())),
    }


def _frees_mapped(steps: list[Step], misuse: Step) -> bool:
    if misuse["op"] != "address_free":
        return False
    model = Model()
    for step in steps:
        model.apply(step)
    return bool(model.reservations[misuse["reservation"]].mappings)


def of_step(model: Model, step: Step) -> Facts:
    if "at" not in step:
        return {"op": step["op"]}
    reservation = model.reservations[step["reservation"]]
    sizes, mapping = [each.chunks for each in reservation.mappings], reservation.mapping_at(step["at"])
    within = reservation.within(step["at"], step["chunks"]) if mapping and "by" in step else [mapping]
    rights = {each.access[step.get("card", 0)] for each in within if each}
    return {
        "op": step["op"],
        "unequal_sizes": len(set(sizes)) > 1,
        "all_mappings": step.get("chunks") == sum(sizes),
        "by": step.get("by"),
        "mapped": bool(mapping),
        "granted": min(rights, key=ACCESS.__getitem__, default=None),
    }


def of_leak(call: Call, chunk: int, gauge: str, loss_per_round: float) -> Facts:
    model, imported = Model(), 0
    for step in call["steps"]:
        model.apply(step)
        if step["op"] == "import":
            imported += 1 if gauge == FDS else model.handles[step["handle"]].memory.chunks * chunk
    created = chunk * sum(step["chunks"] for step in call["steps"] if step["op"] == "create")
    totals = {"share_of_imports": imported, "share_of_created": created}
    return {name: loss_per_round / total for name, total in totals.items() if total}
