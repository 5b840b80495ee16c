"""The properties of shared tensors, and what can be checked of them on a device."""

import re
from dataclasses import replace
from functools import partial

from packaging.version import Version

from gpucts.devices import Device
from gpucts.host import Call
from gpucts.subsystem import WHOLE_CARD, Prober, Property, Shape, Subsystem, Support
from gpucts.workers import WorkerSpec
from gpucts_cases.ipc import calls, facts, judge, script, shrink
from gpucts_cases.ipc.saved import allocate, share
from gpucts_cases.ipc.upgrade import UPGRADE
from gpucts_cases.kits.leaks import LEAK_PROBLEMS, leak_worker
from gpucts_cases.kits.segments import (
    MODES,
    SegmentModeIgnored,
    failure_of,
    probe_allocator,
    refusal_of,
    worker_on_one_connection,
)
from gpucts_cases.kits.steps.step import to_data
from gpucts_reference.ipc import problems
from gpucts_reference.ipc.goals import GOALS
from gpucts_reference.problems import problems_in

FEATURES = (
    "classic",
    "expandable",
    "groups",
    "second card",
    "peer access",
    "empty tensors",
    "pools",
    "orderly exits",
)
_QUANTITIES = (
    *("contents", "early", "exit", "handle", "kept", "settings", "statistics", "view"),
    *("expandable", "fds", "leak", "held back", "address space of the imports"),
)
REMEDY = (
    "it needs Linux 5.6 and the right to trace the other process: give the container CAP_SYS_PTRACE "
    "(docker run --cap-add=SYS_PTRACE), or have the host's owner set kernel.yama.ptrace_scope=0"
)


def _sequence_worker(call: Call) -> WorkerSpec:
    return worker_on_one_connection(call, [8 * memory.words for memory in calls.final_model(call).memories])


def _repeats_worker(call: Call) -> WorkerSpec:
    """A doubled round takes twice the memory."""
    once = _sequence_worker(call)
    return leak_worker(replace(once, memory=2 * once.memory))


SEQUENCE = Property(
    "sequence",
    "gpucts_cases.ipc.worker.programs:play",
    judge.judge_sequence,
    calls.describe_program,
    shrink.simpler_sequences,
    facts.call_facts,
    _sequence_worker,
    shape=calls.SEQUENCE,
    script=script.write_program,
    shrink_draws=False,
)

ROUNDS = replace(
    SEQUENCE,
    name="rounds",
    run="gpucts_cases.ipc.worker.rounds:share_and_release",
    judge=judge.judge_rounds,
    simpler=shrink.simpler_rounds,
    worker=lambda call: leak_worker(_sequence_worker(call), reads_gpu=call["whole_card"]),
    shape=calls.ROUNDS,
)

REPEATS = replace(
    SEQUENCE,
    name="repeats",
    run="gpucts_cases.ipc.worker.rounds:repeat_sequence",
    judge=judge.judge_repeats,
    facts=partial(facts.call_facts, repeats_steps=True),
    worker=_repeats_worker,
    shape=calls.REPEATS,
)

HANDLES = Property(
    "handles",
    "gpucts_cases.ipc.worker.handles:export_twice",
    judge.judge_handles,
    lambda call: "ipc, two classic handles of one allocation, from the driver",
    facts=lambda call: {"expandable": False},
    worker=lambda call: worker_on_one_connection({"settings": MODES["classic"]}, []),
    shape=Shape,
)


def _one_share(mode: str, lacking: dict[str, str], **variables: str) -> tuple[str, Call, WorkerSpec]:
    """The reader allocates first: see the known defect fabric-handle-read-as-fd."""
    steps = to_data([allocate(0, 0, 1), allocate(2, 1, 1), share(0, 1)])
    call = {"settings": MODES[mode], "steps": steps, "cannot": lacking}
    spec = SEQUENCE.worker(call)
    spec = replace(spec, environment={**spec.environment, **variables})
    return "gpucts_cases.ipc.worker.programs:play_in_a_probe", call, spec


def _why_not_shared(device: Device, probe: Prober, mode: str, lacking: dict[str, str]) -> str | None:
    """An error from sharing is a failure, unless the host or the release explains it. So only then try it."""
    release = device.environment["torch"]
    under_wsl = "microsoft" in device.environment.get("kernel", "").lower()
    too_old = mode == "expandable" and Version(release).release < (2, 6)
    has_two_ways = mode == "classic" and device.backend == "rocm"
    refusal = (under_wsl or too_old or has_two_ways) and refusal_of(probe, *_one_share(mode, lacking))
    if not refusal:
        return None
    if too_old and "cannot be shared" in refusal:
        return f"torch {release} cannot share expandable segments"
    if has_two_ways and not failure_of(probe, *_one_share(mode, lacking, HSA_ENABLE_IPC_MODE_LEGACY="0")):
        return f"this host refuses its handles ({refusal}); set HSA_ENABLE_IPC_MODE_LEGACY=0"
    if under_wsl and re.search("(CUDA|HIP)( driver)? error", refusal):
        return f"the driver shares no memory between processes under WSL ({refusal})"
    return None


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        return Support("torch shares device memory only on a GPU")
    lacking, missing = probe_allocator(device, probe)
    if "NUMPY" in refusal_of(probe, "gpucts_cases.ipc.worker.tensors:make_empty_storage", {}, WorkerSpec()):
        lacking["empty tensors"] = "this torch cannot receive one unless NumPy is installed beside it"
    if Version(device.environment["torch"]).release < (2, 9):
        lacking["pools"] = "tensors that outlive a MemPool are shared from torch 2.9 on"
    seen = probe("gpucts_cases.ipc.worker.permission:fetch_both_ways", {})
    if seen["refusal"] and "expandable" not in lacking:
        # Fabric handles need no descriptors, if torch chooses them.
        by_fd = not seen["fabric handles"] or "pidfd" in refusal_of(probe, *_one_share("expandable", lacking))
        if by_fd:
            lacking["expandable"] = (
                f"this host forbids sharing expandable segments ({seen['refusal']}); {REMEDY}"
            )
    for mode in MODES:
        if mode not in lacking and (reason := _why_not_shared(device, probe, mode, lacking)):
            lacking[mode] = reason
    cannot = {feature: lacking[feature] for feature in (*FEATURES, "kernels") if feature in lacking}
    findings = {"fabric_handles": "yes"} if seen["fabric handles"] else {}
    goals = [name for name in GOALS if name != "exit" or "orderly exits" not in lacking]
    missing = {feature: missing[feature] for feature in FEATURES if feature in missing}
    return Support(cannot=cannot, missing=missing, findings=findings, regimes=goals)


def lane(case: str, profile: str) -> str:
    return WHOLE_CARD if case.startswith("release") else ""


SUBSYSTEM = Subsystem(
    "ipc",
    [SEQUENCE, ROUNDS, REPEATS, HANDLES],
    survey,
    facts.FACTS,
    features=FEATURES,
    quantities=_QUANTITIES,
    lane=lane,
    problems=[*problems_in(problems), *LEAK_PROBLEMS, SegmentModeIgnored],
    upgrade=UPGRADE,
)
