"""What the subsystems on top of torch's caching allocator share: its settings, its sizes and its survey."""

from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import Annotated

import msgspec
from hypothesis import strategies as st
from packaging.version import Version

from gpucts.devices import Device
from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.host import Call, Observation
from gpucts.subsystem import Prober
from gpucts.verdict import Verdict
from gpucts.workers import Run, WorkerFailure, WorkerSpec
from gpucts_cases.kits.shapes import Positive, shape
from gpucts_cases.kits.worker.driver import ONE_STREAM, THREE_STREAMS
from gpucts_cases.kits.worker.options import LATER_OPTIONS, mode_of
from gpucts_reference.allocator import EDGES, MIB, QUANTUM, Settings

MAX_SPLIT_MB = 64
MODES = {"expandable": {"expandable_segments": True}, "classic": {"expandable_segments": False}}
BOUNDARIES = sorted(
    {*EDGES.values(), 2048, 5 << 10, 768 << 10, 19 * MIB, 24 * MIB, 60 * MIB, MAX_SPLIT_MB * MIB}
)
NUDGES = (0, 1, -1, QUANTUM, -QUANTUM, -QUANTUM - 1)
_AT_BOUNDARIES = [edge + nudge for edge in BOUNDARIES for nudge in NUDGES if edge + nudge > 0]


def any_size(random: Random, most: int = 70 * MIB) -> int:
    at_boundary = random.choice([size for size in _AT_BOUNDARIES if size <= most])
    return random.choice([at_boundary, random.randint(1, MIB), random.randint(MIB, most)])


sizes = st.integers(0, 2**32).map(lambda seed: any_size(Random(seed)))

OPTION_KEYS = {
    "expandable_segments": bool,
    "max_split_size_mb?": Positive | None,
    "max_non_split_rounding_mb?": Positive | None,
    "roundup_power2_divisions?": Positive | None,
    "garbage_collection_threshold?": Annotated[float, msgspec.Meta(gt=0, lt=1)] | None,
    "release_lock_on_cudamalloc?": bool | None,
    "pinned_use_cuda_host_register?": bool | None,
    "pinned_num_register_threads?": Positive | None,
}
SETTINGS = {"settings": shape(OPTION_KEYS)}


def settings_of(call: Call) -> Settings:
    return Settings(**call["settings"])


def worker_for(call: Call, requests: Iterable[int]) -> WorkerSpec:
    """It allows for as much memory as the requests could take, were nothing reused."""
    settings = settings_of(call)
    memory = sum(map(settings.footprint, requests))
    environment = dict.fromkeys(ALLOCATOR_VARIABLES, str(settings)) | THREE_STREAMS
    return WorkerSpec(environment, memory=memory)


def worker_on_one_connection(call: Call, requests: Iterable[int], exclusive: bool = False) -> WorkerSpec:
    """A new one, whose context is cheap. Its streams may wait for each other."""
    spec = worker_for(call, requests)
    return replace(spec, environment={**spec.environment, **ONE_STREAM}, fresh=True, exclusive=exclusive)


def cover_settings(call: Call, verdict: Verdict) -> None:
    verdict.cover(mode_of(call["settings"]), *call["settings"].keys() & LATER_OPTIONS)


def prove_settings(call: Call, observation: Observation, verdict: Verdict) -> None:
    """torch may ignore the option with no more than a warning."""
    cover_settings(call, verdict)
    with verdict.aside():
        verdict.equal("expandable", observation["expandable"], [call["settings"]["expandable_segments"]])


def rounder_sizes(size: int) -> list[int]:
    return [other for other in (8, 2 * MIB, 20 * MIB, size // MIB * MIB) if 0 < other < size]


def _has_expandable(device: Device) -> bool:
    """Where torch should have them, ignoring the setting is a failure. Elsewhere they may be backported."""
    if device.backend != "rocm":
        return True
    built_for = int(device.environment["torch_toolkit"].partition(".")[0])
    return built_for >= 7 and Version(device.environment["torch"]) >= Version("2.12.0rc1")


def refusal_of(probe: Prober, run: Run, call: Call, spec: WorkerSpec) -> str:
    """The exception that a call raises here, if any. A crash or a hang is left for the cases to meet."""
    try:
        probe(run, call, spec)
    except WorkerFailure as failure:
        return str(failure).partition("\n")[0] * (failure.kind == "exception")
    return ""


def look_around(device: Device, probe: Prober) -> tuple[dict[str, str], dict[str, str]]:
    """What is lacking here, each with its reason, and the other findings."""
    spec = worker_for({"settings": MODES["expandable"]}, ())
    call = {"try_expandable": not _has_expandable(device)}
    seen = probe("gpucts_cases.kits.worker.card:look_around", call, spec)
    release = f"torch {device.environment['torch']}"
    lacking = {feature: f"{release} has no {what}" for feature, what in seen["lacking"].items()}
    findings = {"peer_card": str(seen["reachable_from"][0])} if seen["reachable_from"] else {}
    if not findings:
        lacking["peer access"] = "it needs a second card that can reach this one"
    if seen["ignores_expandable"]:
        remedy = "it needs torch 2.12, built for ROCm 7.0"
        lacking["expandable"] = f"{release} ignores expandable_segments:True; {remedy}"
    if device.stand_in:
        lacking["kernels"] = "none run on the stand-in, so contents are written and read by copy"
    return lacking, findings
