"""The properties of shared tensors, and what can be checked of them on a device."""

from dataclasses import replace

from packaging.version import Version

from gpucts.devices import Device
from gpucts.host import Call
from gpucts.subsystem import WHOLE_CARD, Prober, Property, Subsystem, Support
from gpucts.workers import WorkerSpec
from gpucts_cases.ipc import calls, facts, judge, script, shrink
from gpucts_cases.ipc.generate import allocate, send
from gpucts_cases.kits.leaks import leak_worker
from gpucts_cases.kits.segments import MODES, failure_of, look_around, refusal_of, worker_on_one_connection
from gpucts_reference.ipc import Model
from gpucts_reference.ipc.audit import GROUP_REGIMES, REGIMES

FEATURES = ("classic", "expandable", "groups", "peer access", "empty tensors", "pools")
_QUANTITIES = (
    *("contents", "early", "exit", "handle", "kept", "settings", "statistics", "view"),
    *("expandable", "fds", "leak", "held back", "address space of the imports"),
)
REMEDY = (
    "it needs Linux 5.6 and the right to trace the other process: give the container CAP_SYS_PTRACE "
    "(docker run --cap-add=SYS_PTRACE), or have the host's owner set kernel.yama.ptrace_scope=0"
)


def _fresh_worker(call: Call, words: list[int]) -> WorkerSpec:
    return worker_on_one_connection(call, [8 * count for count in words])


def _sequence_worker(call: Call) -> WorkerSpec:
    model = Model()
    for step in call["steps"]:
        model.apply(step)  # refuses a stored call whose steps make no sense
    return _fresh_worker(call, [memory.words for memory in model.memories])


SEQUENCE = Property(
    "sequence",
    "gpucts_cases.ipc.worker.group:play",
    judge.judge_sequence,
    calls.describe_sequence,
    shrink.simpler_sequences,
    facts.call_facts,
    _sequence_worker,
    shape=calls.SEQUENCE,
    script=script.write_sequence,
)

ROUNDS = Property(
    "rounds",
    "gpucts_cases.ipc.worker.group:share_and_release",
    judge.judge_rounds,
    calls.describe_rounds,
    shrink.simpler_rounds,
    facts.call_facts,
    lambda call: leak_worker(_fresh_worker(call, call["words"]), reads_card=call["whole_card"]),
    shape=calls.ROUNDS,
    script=script.write_rounds,
)


def _repeats_worker(call: Call) -> WorkerSpec:
    """A doubled round takes twice the memory."""
    once = _sequence_worker(call)
    return leak_worker(replace(once, memory=2 * once.memory))


REPEATS = replace(
    SEQUENCE,
    name="repeats",
    run="gpucts_cases.ipc.worker.group:repeat_sequence",
    judge=judge.judge_repeats,
    worker=_repeats_worker,
    shape=calls.REPEATS,
    script=None,
)


def _one_share(mode: str, lacking: dict[str, str], **variables: str) -> tuple[str, Call, WorkerSpec]:
    call = {"settings": MODES[mode], "steps": [allocate(0, 0, 1), send("share", 0, 1)], "cannot": lacking}
    spec = SEQUENCE.worker(call)
    spec = replace(spec, environment={**spec.environment, **variables})
    return "gpucts_cases.ipc.worker.group:play_in_a_survey", call, spec


def _why_not_expandable(device: Device, probe: Prober, lacking: dict[str, str]) -> str | None:
    if refusal := probe("gpucts_cases.ipc.worker.permission:fetch_both_ways", {})["refusal"]:
        return f"this host forbids sharing expandable segments ({refusal}); {REMEDY}"
    release = device.environment["torch"]  # from 2.6, a refusal is a failure and not a lack
    if Version(release).release < (2, 6) and "cannot be shared" in refusal_of(
        probe, *_one_share("expandable", lacking)
    ):
        return f"torch {release} cannot share expandable segments"
    return None


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        return Support("torch shares device memory only on a GPU")
    lacking, findings = look_around(device, probe)
    if "NUMPY" in refusal_of(probe, "gpucts_cases.ipc.worker.side:make_empty_storage", {}, WorkerSpec()):
        lacking["empty tensors"] = "this torch cannot receive one unless NumPy is installed beside it"
    if "expandable" not in lacking and (reason := _why_not_expandable(device, probe, lacking)):
        lacking["expandable"] = reason
    if Version(device.environment["torch"]).release < (2, 9):
        lacking["pools"] = "tensors that outlive a MemPool are shared from torch 2.9 on"
    refusal = device.backend == "rocm" and refusal_of(probe, *_one_share("classic", lacking))
    if refusal and not failure_of(probe, *_one_share("classic", lacking, HSA_ENABLE_IPC_MODE_LEGACY="0")):
        lacking["classic"] = f"this host refuses its handles ({refusal}); set HSA_ENABLE_IPC_MODE_LEGACY=0"
    cannot = {feature: lacking[feature] for feature in (*FEATURES, "kernels") if feature in lacking}
    return Support(cannot=cannot, findings=findings, regimes=REGIMES + GROUP_REGIMES)


def lane(case: str, profile: str) -> str:
    return WHOLE_CARD * case.startswith("release")


SUBSYSTEM = Subsystem(
    "ipc",
    [SEQUENCE, ROUNDS, REPEATS],
    survey,
    facts.FACTS,
    features=FEATURES,
    quantities=_QUANTITIES,
    lane=lane,
)
