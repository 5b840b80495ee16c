"""The allocator's properties, and what can be checked of them on a device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from packaging.version import Version

from gpucts.devices import Device
from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.host import Call
from gpucts.subsystem import WHOLE_CARD, Prober, Property, Shape, Subsystem, Support
from gpucts.workers import WorkerFailure, WorkerSpec
from gpucts_cases.allocator import calls, facts, judge, script, shrink
from gpucts_cases.allocator.generate.blocks import OPTIONS
from gpucts_cases.allocator.replays.property import REPLAY
from gpucts_cases.allocator.replays.traces import read_trace
from gpucts_cases.allocator.steps.experiments.functions import CopyThroughPeer
from gpucts_cases.allocator.steps.pools import POOL_KINDS, DropPool
from gpucts_cases.allocator.steps.process import DRIVER_FUNCTIONS, Refuse
from gpucts_cases.allocator.steps.transfers import Grow, New, TransferStep
from gpucts_cases.allocator.timing import TIMED, TIMED_FACTS
from gpucts_cases.allocator.upgrade import UPGRADE
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.kits.leaks import LEAK_PROBLEMS, leak_worker
from gpucts_cases.kits.segments import (
    MODES,
    SegmentModeIgnored,
    environment_for,
    is_before,
    probe_allocator,
    worker_for,
    worker_on_one_connection,
)
from gpucts_cases.kits.timing import with_timing
from gpucts_cases.kits.worker.options import LATER_FUNCTIONS, LATER_OPTIONS
from gpucts_reference.allocator.checkers.goals import BASIC_GOALS, EXPANDABLE_GOALS, POOL_GOALS, PROGRAM_GOALS
from gpucts_reference.allocator.model import Model
from gpucts_reference.allocator.problems import (
    accounts,
    blocks,
    experiments,
    memory,
    process,
    replays,
    workloads,
)
from gpucts_reference.problems import problems_in

_PROGRAMS_SINCE = (2, 9)
FEATURES = (
    *("classic", "expandable", "peer access", "pools", "expandable pools"),
    *("invalid captures", "driver call counts", "options in snapshots", *LATER_OPTIONS, *LATER_FUNCTIONS),
    *("programs", "concurrency", *POOL_KINDS, "pinned statistics", "refusals", "async backend"),
    *("exhaustion", "workloads", "sleep", "second card", "orderly exits", *ALLOCATOR_VARIABLES),
)
_QUANTITIES = (
    *("outcome", "refusal", "exit", "observer", "trace", "snapshot", "statistics", "driver", "holdings"),
    *("settings", "expandable", "placement", "overlap", "contents", "early", "growth", "cap", "reuse"),
    *("out of memory", "release", "kept", "pinned statistics", "reserved", "fds", "leak", "access"),
    *("stretches", "backend", "ends", "untiled", "left", "references lost", "held back", "history"),
    *("returned", "stream", "result", "state", "message", "pinned growth", "effect", "steady state"),
)


def _requests(call: Call) -> list[int]:
    model = Model()
    return [block.size for step in calls.steps_of(call) for block in step.take(model).allocated]


def _plain_worker() -> WorkerSpec:
    return worker_on_one_connection({"settings": MODES["classic"]}, ())


def _sequence_worker(call: Call) -> WorkerSpec:
    spec = worker_for(call, _requests(call))
    return replace(spec, exclusive=True) if call.get("crowded") else spec


SEQUENCE = Property(
    "sequence",
    "gpucts_cases.allocator.worker.programs:run_and_follow_up",
    judge.judge_sequence,
    calls.describe_program,
    shrink.simpler_sequences,
    facts.sequence_facts,
    _sequence_worker,
    stateful=True,
    shape=calls.SEQUENCE,
    script=script.write_program,
    shrink_draws=False,
)
FAULTING_SEQUENCE = replace(SEQUENCE, name="faulting_sequence", marks=["faults_gpu"])
REPEATS = replace(
    SEQUENCE,
    name="repeats",
    run="gpucts_cases.allocator.worker.programs:run_repeatedly",
    judge=judge.judge_repeats,
    describe=partial(calls.describe_program, what="steps, round after round,"),
    simpler=shrink.simpler_repeats,
    worker=lambda call: leak_worker(
        worker_on_one_connection(call, _requests(call), exclusive=bool(call.get("crowded")))
    ),
    shape=calls.REPEATS,
)
CHECKPOINTS = replace(
    SEQUENCE,
    name="checkpoints",
    run="gpucts_cases.allocator.worker.programs:run_once",
    judge=judge.judge_checkpoints,
    describe=partial(calls.describe_program, what="steps on checkpoints of a pool"),
    simpler=shrink.simpler_steps,
    facts=facts.checkpoint_facts,
    shape=calls.CHECKPOINTS,
)
CYCLE = replace(
    SEQUENCE,
    name="cycle",
    run="gpucts_cases.allocator.worker.rounds:repeat_cycle",
    judge=judge.judge_cycle,
    describe=partial(calls.describe_program, what="steps, {rounds} rounds that keep what they do not free,"),
    simpler=shrink.simpler_cycles,
    facts=facts.cycle_facts,
    worker=lambda call: worker_for(call, _requests(call) * call["rounds"]),
    shape=calls.CYCLE,
    script=script.write_cycle,
)
RELEASE = replace(
    SEQUENCE,
    name="release",
    run="gpucts_cases.allocator.worker.rounds:fill_and_release",
    judge=judge.judge_release,
    describe=partial(calls.describe_program, what="steps, at least {rounds} rounds,"),
    simpler=shrink.simpler_releases,
    facts=facts.option_facts,
    worker=lambda call: leak_worker(worker_on_one_connection(call, [*_requests(call), 2**28])),
    stateful=False,
    shape=calls.RELEASE,
    script=script.write_release,
)
PEER = replace(
    SEQUENCE,
    name="peer",
    run="gpucts_cases.allocator.worker.peer:pass_through",
    judge=judge.judge_peer,
    describe=partial(calls.describe_program, what="steps with peer access"),
    simpler=shrink.simpler_steps,
    facts=facts.option_facts,
    # A process lets a peer in only once.
    worker=lambda call: replace(worker_for(call, _requests(call)), fresh=True, uses_peer=True),
    shape=calls.PEER,
)


def _backend_worker(call: Call, requests: list[int]) -> WorkerSpec:
    """With as many connections to the GPU as programs have."""
    variables = environment_for(calls.environment_of(call))
    return replace(
        worker_for(call, requests),
        environment=variables,
        before_import="backend" in call or call.get("before_import", False),
    )


def _transfers_worker(call: Call) -> WorkerSpec:
    steps = TransferStep.parse(call["steps"])
    new = [step for step in steps if isinstance(step, New)]
    requests = [step.size for step in new] + [step.by for step in steps if isinstance(step, Grow)]
    return replace(_backend_worker(call, requests), uses_peer=any(step.home == "peer" for step in new))


TRANSFERS = Property(
    "transfers",
    "gpucts_cases.allocator.worker.transfers:transfer",
    judge.judge_transfers,
    calls.describe_transfers,
    shrink.simpler_transfers,
    facts.transfer_facts,
    _transfers_worker,
    stateful=True,
    shape=calls.TRANSFERS,
    script=script.write_transfers,
    shrink_draws=False,
)
TRANSFER_REPEATS = replace(
    TRANSFERS,
    name="transfer_repeats",
    run="gpucts_cases.allocator.worker.transfers:repeat_transfers",
    judge=judge.judge_transfer_repeats,
    describe=partial(calls.describe_transfers, what="streams, round after round,"),
    worker=lambda call: leak_worker(_transfers_worker(call)),
)


def _workload_worker(call: Call) -> WorkerSpec:
    """It is left with deterministic algorithms on, so this variable keeps other calls out of it."""
    spec = _backend_worker(call, [2 * 2**30])
    return replace(spec, environment={**spec.environment, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"})


WORKLOAD = Property(
    "workload",
    "gpucts_cases.allocator.worker.workloads:run_workload",
    judge.judge_workload,
    calls.describe_workload,
    shrink.simpler_workloads,
    facts.workload_facts,
    _workload_worker,
    stateful=True,
    shape=calls.WORKLOAD,
    script=script.write_workload,
    shrink_draws=False,
)


def _experiment_worker(call: Call) -> WorkerSpec:
    largest = max(step.get("size", 0) for step in call["steps"])
    uses_peer = any(step["op"] == CopyThroughPeer.op for step in call["steps"])
    spec = _backend_worker(call, [2 * largest + 2**29])
    return replace(spec, environment={**spec.environment, **ONE_STREAM}, fresh=True, uses_peer=uses_peer)


EXPERIMENTS = Property(
    "experiments",
    "gpucts_cases.allocator.worker.experiments:run_experiments",
    judge.judge_experiments,
    calls.describe_experiments,
    shrink.simpler_experiments,
    facts.experiment_facts,
    _experiment_worker,
    stateful=True,
    shape=calls.EXPERIMENTS,
    script=script.write_experiments,
    shrink_draws=False,
)

SNAPSHOT = Property(
    "snapshot",
    "gpucts_cases.allocator.worker.references:snapshot_a_pool",
    judge.judge_snapshot,
    lambda call: "allocator, memory_snapshot((0, 1000))",
    worker=lambda call: _plain_worker(),
    shape=Shape,
    script=script.write_snapshot,
)

FIRST_USE = Property(
    "first_use",
    "gpucts_cases.allocator.worker.first_use:ask_and_fork",
    judge.judge_first_use,
    lambda call: f"allocator, {', '.join(call['functions'])} and a fork before the GPU's first use",
    shrink.simpler_first_uses,
    worker=lambda call: worker_on_one_connection(call, [8]),
    shape=calls.FIRST_USE,
    script=script.write_first_use,
)


def _churn_worker(call: Call) -> WorkerSpec:
    return _backend_worker(call, [2 * call["live"] * call["largest"] + 2**26] * call["threads"])


CHURN = Property(
    "churn",
    "gpucts_cases.allocator.worker.churn:churn",
    judge.judge_churn,
    calls.describe_churn,
    shrink.simpler_churns,
    facts.churn_facts,
    _churn_worker,
    stateful=True,
    shape=calls.CHURN,
    shrink_draws=False,
)

STREAMS = Property(
    "streams",
    "gpucts_cases.allocator.worker.churn:use_streams",
    judge.judge_streams,
    lambda call: f"allocator, two blocks on each of several streams with {calls.environment_of(call)}",
    # The driver keeps address space that an earlier call has freed.
    worker=lambda call: replace(_backend_worker(call, []), fresh=call["settings"]["expandable_segments"]),
    shape=calls.STREAMS,
)


STREAM_AFTER_CAPTURE = Property(
    "stream_after_capture",
    "gpucts_cases.allocator.worker.survey:invalidate_a_capture",
    judge.judge_stream_after_capture,
    lambda call: "allocator, a stream after a capture that synchronizes",
    worker=lambda call: _plain_worker(),
    shape=Shape,
)


def _lacking_in_the_driver(probe: Prober, has_expandable: bool) -> Iterator[tuple[str, str]]:
    try:
        error = probe(STREAM_AFTER_CAPTURE.run, {}, _plain_worker())["stream error"]
    except WorkerFailure as failure:
        error = str(failure).partition("\n")[0]
    if error:  # allocator.invalid_capture then fails, unless a known defect explains it
        yield "invalid captures", f"a stream is unusable after one ({error})"
    seen = probe("gpucts_cases.allocator.worker.survey:ask_the_driver", {}, _plain_worker())
    if not seen["stream-ordered pools"]:
        yield "async backend", "the GPU has no stream-ordered memory pools"
    # Only one case makes cudaHostAlloc fail, and skips by itself.
    needed = {
        "cudaMalloc",
        "cudaFree",
        *(name for name in DRIVER_FUNCTIONS if has_expandable and "cuMem" in name),
    }
    if names := sorted(needed.intersection(seen["out of reach"])):
        yield "refusals", f"this build of torch does not call {names[0]} through a pointer of its own"


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        return Support("torch has no caching allocator on the CPU")
    lacking, missing = probe_allocator(device, probe)
    lacking.update(_lacking_in_the_driver(probe, "expandable" not in lacking))
    if Version(device.environment["torch"]).release < _PROGRAMS_SINCE:
        lacking["programs"] = "the model of pools and captures across threads is that of torch 2.9 and later"
    if reason := lacking.get("programs"):
        lacking["workloads"] = reason
    elif "kernels" in lacking:
        lacking["workloads"] = "they run kernels, and a stand-in has none"
    if reason := lacking.get("programs") or lacking.get("pluggable") or lacking.get("expandable"):
        lacking["sleep"] = reason
    if not device.stand_in:
        lacking["exhaustion"] = "only a stand-in is filled to the brim, because other processes may use a GPU"
    if is_before(device, "2.10"):
        lacking["PYTORCH_ALLOC_CONF"] = "it takes the place of the vendors' variables from torch 2.10 on"
    if device.backend != "rocm":
        lacking["PYTORCH_HIP_ALLOC_CONF"] = "only a build for ROCm has to read it"
    elif is_before(device, "2.9"):
        lacking["async backend"] = "on ROCm it is checked from torch 2.9 on"
    return Support(cannot=lacking, missing=missing, regimes=[*_coverage_goals({*lacking, *missing})])


def _coverage_goals(lacking: set[str]) -> Iterator[str]:
    yield from BASIC_GOALS
    for kind in calls.SEQUENCE_STEPS:
        if not {kind.feature, kind.feature and "programs"} & lacking and kind not in (DropPool, Refuse):
            yield kind.op
    if "expandable" not in lacking:
        yield from EXPANDABLE_GOALS
    if "pools" not in lacking:
        yield from (*POOL_GOALS, DropPool.op)
    if "programs" not in lacking:
        yield from PROGRAM_GOALS


def lane(case: str, profile: str) -> str:
    """One process takes the known defects, since most cost a context, and the driver makes one at a time."""
    if case.startswith(("release", "full_card")):
        return WHOLE_CARD
    kind, *choices = case.split(".")
    if kind == "known":
        return kind
    if kind in ("workloads", "graph_trees"):
        return f"workloads {choices[0]}"
    return " ".join(name for name in choices if name in (*MODES, *OPTIONS) and name != "plain")


_PROPERTIES = [SEQUENCE, FAULTING_SEQUENCE, CYCLE, RELEASE, PEER, TRANSFERS, CHECKPOINTS]
_PROPERTIES += [
    WORKLOAD,
    EXPERIMENTS,
    REPEATS,
    TRANSFER_REPEATS,
    SNAPSHOT,
    FIRST_USE,
    CHURN,
    STREAMS,
    STREAM_AFTER_CAPTURE,
    REPLAY,
]
_UNTIMED = Subsystem(
    "allocator",
    _PROPERTIES,
    survey,
    facts.FACTS,
    features=FEATURES,
    quantities=_QUANTITIES,
    lane=lane,
    problems=[
        *problems_in(accounts, blocks, experiments, memory, process, replays, workloads),
        *LEAK_PROBLEMS,
        SegmentModeIgnored,
    ],
    upgrade=UPGRADE,
    read_trace=read_trace,
)
SUBSYSTEM = with_timing(_UNTIMED, TIMED, TIMED_FACTS)
