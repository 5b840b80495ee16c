from dataclasses import replace

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts.subsystem import Property, Subsystem
from gpucts.workers import WorkerSpec
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.vmm.calls import describe, simpler
from gpucts_cases.vmm.convention import judge_convention
from gpucts_cases.vmm.judge import judge_sequence
from gpucts_cases.vmm.leaks import OF_THE_CARD, judge_leaks
from gpucts_cases.vmm.outside_contract import judge_last_step
from gpucts_cases.vmm.script import TORCH_CHUNK
from gpucts_cases.vmm.survey import TRY_CONVENTIONS, survey


def _facts(call: Call) -> Facts:
    ops = {step["op"] for step in call["steps"]}
    return {"retains": "retain" in ops, "imports": "import" in ops, "reuses_addresses": "reuse" in call}


def _worker(call: Call) -> WorkerSpec:
    chunks = sum(step["chunks"] for step in call["steps"] if step["op"] == "create")
    large = chunks * max(call["least_chunk"], TORCH_CHUNK) > 2**32
    return WorkerSpec(
        ONE_STREAM, exclusive=large or any(gauge in OF_THE_CARD for gauge in call.get("gauges", ()))
    )


SEQUENCE = Property(
    name="sequence",
    run="gpucts_cases.vmm.run:run_sequence",
    judge=judge_sequence,
    describe=describe,
    simpler=simpler,
    facts=_facts,
    worker=_worker,
    stateful=True,
)

LEAKS = replace(SEQUENCE, name="leaks", run="gpucts_cases.vmm.run:run_repeatedly", judge=judge_leaks)

OUTSIDE_CONTRACT = Property(
    name="outside_contract",
    run="gpucts_cases.vmm.run:run_outside_contract",
    judge=judge_last_step,
    describe=describe,
    facts=_facts,
    worker=_worker,
    stateful=True,
)

ENFORCEMENT = replace(OUTSIDE_CONTRACT, name="enforcement", marks=["faults_gpu"])

FD_CONVENTION = Property(
    name="fd_convention",
    run=TRY_CONVENTIONS,
    judge=judge_convention,
    worker=lambda call: WorkerSpec(ONE_STREAM),
    describe=lambda call: (
        "vmm, fd convention\nexport a written chunk; import it by pointer, else by value; read it"
    ),
)

SUBSYSTEM = Subsystem(
    name="vmm",
    properties=[SEQUENCE, LEAKS, OUTSIDE_CONTRACT, ENFORCEMENT, FD_CONVENTION],
    survey=survey,
    facts={
        "retains": Fact(bool, "the sequence has a Retain"),
        "imports": Fact(bool, "the sequence has an import"),
        "reuses_addresses": Fact(bool, "the sequence is repeated at once in the address space that it frees"),
        "op": Fact(str, "the step at which the result is wrong"),
        "unequal_sizes": Fact(bool, "that step's reservation holds mappings of different sizes"),
        "by": Fact(str, "how a forbidden access was made: copy or kernel"),
        "mapped": Fact(bool, "that access was to mapped memory"),
        "share_of_imports": Fact(float, "a leak, divided by the bytes (for fds, the handles) imported"),
    },
    needs_torch=False,
)
