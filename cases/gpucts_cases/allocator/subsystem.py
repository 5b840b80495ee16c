"""The allocator's properties, and what can be checked of them on a device."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from gpucts.devices import Device
from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.host import Call
from gpucts.subsystem import WHOLE_CARD, Prober, Property, Shape, Subsystem, Support
from gpucts.workers import WorkerFailure, WorkerSpec
from gpucts_cases.allocator import calls, facts, judge, script, shrink
from gpucts_cases.allocator.generate.steps import OPTIONS
from gpucts_cases.allocator.worker.trap import REFUSABLE
from gpucts_cases.kits.leaks import leak_worker
from gpucts_cases.kits.segments import (
    MODES,
    environment_for,
    is_before,
    look_around,
    worker_for,
    worker_on_one_connection,
)
from gpucts_cases.kits.worker.options import LATER_OPTIONS
from gpucts_reference.allocator import Model
from gpucts_reference.allocator.audit import EXPANDABLE_REGIMES, POOL_REGIMES, PROGRAM_REGIMES, REGIMES

_PROGRAMS_SINCE = (2, 9)
FEATURES = (
    *("classic", "expandable", "peer access", "pools", "expandable pools"),
    *("invalid captures", "driver call counts", *LATER_OPTIONS),
    *("programs", "concurrency", *calls.POOL_KINDS, "pinned statistics", "refusals", "async backend"),
    *("exhaustion", "second card", "orderly exits", *ALLOCATOR_VARIABLES),
)
_QUANTITIES = (
    *("outcome", "refusal", "exit", "observer", "trace", "snapshot", "statistics", "driver", "holdings"),
    *("settings", "expandable", "placement", "overlap", "contents", "early", "growth", "cap", "reuse"),
    *("out of memory", "release", "kept", "pinned statistics", "reserved", "fds", "leak", "access"),
    *("stretches", "backend", "ends", "untiled", "left", "references lost", "held back", "history"),
    *("returned", "stream"),
)


def _requests(call: Call) -> list[int]:
    model = Model()
    return [block.size for step in call["steps"] for block in model.apply(step).allocated]


def _plain_worker() -> WorkerSpec:
    return worker_on_one_connection({"settings": MODES["classic"]}, ())


def _sequence_worker(call: Call) -> WorkerSpec:
    spec = worker_for(call, _requests(call))
    return replace(spec, exclusive=True) if call.get("crowded") else spec


SEQUENCE = Property(
    "sequence",
    "gpucts_cases.allocator.worker.rounds:play_and_follow_up",
    judge.judge_sequence,
    calls.describe_sequence,
    shrink.simpler_sequences,
    facts.sequence_facts,
    _sequence_worker,
    stateful=True,
    shape=calls.SEQUENCE,
    script=script.write_sequence,
)
FAULTING_SEQUENCE = replace(SEQUENCE, name="faulting_sequence", marks=["faults_gpu"])
REPEATS = replace(
    SEQUENCE,
    name="repeats",
    run="gpucts_cases.allocator.worker.rounds:repeat_sequence",
    judge=judge.judge_repeats,
    describe=calls.describe_repeats,
    simpler=shrink.simpler_repeats,
    worker=lambda call: leak_worker(
        worker_on_one_connection(call, _requests(call), exclusive=bool(call.get("crowded")))
    ),
    shape=calls.REPEATS,
    script=None,
)

CYCLE = Property(
    "cycle",
    "gpucts_cases.allocator.worker.rounds:repeat_cycle",
    judge.judge_cycle,
    calls.describe_cycle,
    shrink.simpler_cycles,
    facts.cycle_facts,
    lambda call: worker_for(call, [entry["size"] for entry in call["cycle"]] * call["rounds"]),
    stateful=True,
    shape=calls.CYCLE,
    script=script.write_cycle,
)

RELEASE = Property(
    "release",
    "gpucts_cases.allocator.worker.rounds:fill_and_release",
    judge.judge_release,
    calls.describe_release,
    shrink.simpler_releases,
    facts.option_facts,
    lambda call: leak_worker(worker_on_one_connection(call, [*call["sizes"], 2**28])),
    shape=calls.RELEASE,
)


def _peer_worker(call: Call) -> WorkerSpec:
    """A process lets a peer in once."""
    spec = worker_for(call, [block["size"] for block in (*call.get("before", ()), *call["blocks"])])
    return replace(spec, fresh=True, uses_peer=True)


PEER = Property(
    "peer",
    "gpucts_cases.allocator.worker.peer:pass_through",
    judge.judge_peer,
    calls.describe_peer,
    shrink.simpler_peer_calls,
    facts.option_facts,
    _peer_worker,
    stateful=True,
    shape=calls.PEER,
)


def _backend_worker(call: Call, requests: list[int]) -> WorkerSpec:
    """With as many connections to the card as programs have."""
    variables = environment_for(calls.environment_of(call))
    spec = replace(worker_for(call, requests), environment=variables, before_import="backend" in call)
    return replace(spec, uses_peer=any(step.get("home") == "peer" for step in call.get("steps", ())))


TRANSFERS = Property(
    "transfers",
    "gpucts_cases.allocator.worker.transfers:transfer",
    judge.judge_transfers,
    calls.describe_transfers,
    shrink.simpler_transfers,
    facts.transfer_facts,
    lambda call: _backend_worker(call, [step.get("size", step.get("by", 0)) for step in call["steps"]]),
    stateful=True,
    shape=calls.TRANSFERS,
    script=script.write_transfers,
)
TRANSFER_REPEATS = replace(
    TRANSFERS,
    name="transfer_repeats",
    run="gpucts_cases.allocator.worker.transfers:repeat_transfers",
    judge=judge.judge_transfer_repeats,
    describe=lambda call: calls.describe_transfers(call).replace("streams", "streams, round after round,", 1),
    worker=lambda call: leak_worker(TRANSFERS.worker(call)),
    script=None,
)

CHECKPOINTS = Property(
    "checkpoints",
    "gpucts_cases.allocator.worker.checkpoints:branch",
    judge.judge_checkpoints,
    calls.describe_checkpoints,
    shrink.simpler_checkpoints,
    facts.checkpoint_facts,
    lambda call: worker_for(call, [step["size"] for step in call["steps"] if "size" in step]),
    stateful=True,
    shape=calls.CHECKPOINTS,
    script=script.write_checkpoints,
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
    lambda call: f"allocator, {', '.join(call['functions'])} and a fork before the card's first use",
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
        yield "async backend", "the card has no stream-ordered memory pools"
    # Only one case refuses cudaHostAlloc, and skips by itself.
    needed = {"cudaMalloc", "cudaFree", *(name for name in REFUSABLE if has_expandable and "cuMem" in name)}
    if names := sorted(needed.intersection(seen["out of reach"])):
        yield "refusals", f"this build of torch does not call {names[0]} through a pointer of its own"


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        return Support("torch has no caching allocator on the CPU")
    lacking, missing = look_around(device, probe)
    lacking.update(_lacking_in_the_driver(probe, "expandable" not in lacking))
    if Version(device.environment["torch"]).release < _PROGRAMS_SINCE:
        lacking["programs"] = "the model of pools and captures across threads is that of torch 2.9 and later"
    if not device.stand_in:
        lacking["exhaustion"] = "only a stand-in is filled to the brim, because a card may have other tenants"
    if is_before(device, "2.10"):
        lacking["PYTORCH_ALLOC_CONF"] = "it takes the place of the vendors' variables from torch 2.10 on"
    if device.backend != "rocm":
        lacking["PYTORCH_HIP_ALLOC_CONF"] = "only a build for ROCm has to read it"
    elif is_before(device, "2.9"):
        lacking["async backend"] = "on ROCm it is checked from torch 2.9 on"
    regimes = EXPANDABLE_REGIMES * ("expandable" not in lacking) + POOL_REGIMES * (
        "pools" not in lacking | missing
    )
    regimes += PROGRAM_REGIMES * ("programs" not in lacking)
    return Support(cannot=lacking, missing=missing, regimes=REGIMES + regimes)


def lane(case: str, profile: str) -> str:
    """Most witnesses cost a context. One process takes them, or at the end all would queue for the driver."""
    if case.startswith(("release", "full_card")):
        return WHOLE_CARD
    kind, *choices = case.split(".")
    if kind == "known":
        return kind
    return " ".join(name for name in choices if name in (*MODES, *OPTIONS) and name != "plain")


_PROPERTIES = [SEQUENCE, FAULTING_SEQUENCE, CYCLE, RELEASE, PEER, TRANSFERS, CHECKPOINTS]
_PROPERTIES += [REPEATS, TRANSFER_REPEATS, SNAPSHOT, FIRST_USE, CHURN, STREAMS, STREAM_AFTER_CAPTURE]
SUBSYSTEM = Subsystem(
    "allocator", _PROPERTIES, survey, facts.FACTS, features=FEATURES, quantities=_QUANTITIES, lane=lane
)
