"""What the subsystems on top of torch's caching allocator share: its settings, its sizes and its probe."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Annotated

import msgspec
from hypothesis import strategies as st
from packaging.version import Version

from gpucts.devices import Device
from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.host import Call
from gpucts.listing import Listing
from gpucts.subsystem import Prober
from gpucts.verdict import Verdict
from gpucts.workers import Run, WorkerFailure, WorkerSpec
from gpucts_cases.driver import ONE_STREAM, THREE_STREAMS
from gpucts_cases.kits.shapes import Positive, shape
from gpucts_cases.kits.steps.report import report_problem
from gpucts_cases.kits.worker.options import LATER_OPTIONS, mode_of
from gpucts_reference.allocator import EDGES, MIB, QUANTUM, Settings
from gpucts_reference.problems import Problem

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

_LIST_OF_DIVISIONS = Annotated[
    str, msgspec.Meta(pattern=r"^\[([1-9]\d{0,4}:[1-9]\d?,){0,16}(>|[1-9]\d{0,4}):[1-9]\d?\]\Z")
]
_GIBIBYTES = Annotated[str, msgspec.Meta(pattern=r"^[1-9]\d{0,5}G\Z")]
OPTION_KEYS = {
    "expandable_segments": bool,
    "max_split_size_mb?": Positive | None,
    "max_non_split_rounding_mb?": Positive | None,
    "roundup_power2_divisions?": Positive | _LIST_OF_DIVISIONS | None,
    "garbage_collection_threshold?": Annotated[float, msgspec.Meta(gt=0, lt=1)] | None,
    "release_lock_on_cudamalloc?": bool | None,
    "pinned_use_cuda_host_register?": bool | None,
    "pinned_num_register_threads?": Positive | None,
    "large_segment_size_mb?": Positive | None,
    "pinned_use_background_threads?": bool | None,
    "pinned_reserve_segment_size_mb?": Positive | None,
    "pinned_max_cached_size_mb?": Positive | None,
    "pinned_max_round_threshold_mb?": Positive | None,
    "pinned_free_catch_all?": bool | None,
    "graph_capture_record_stream_reuse?": bool | None,
    "per_process_memory_fraction?": Annotated[float, msgspec.Meta(gt=0, le=1)] | None,
    "throw_on_cudamalloc_oom?": bool | None,
    "expandable_segments_reserve?": Annotated[float, msgspec.Meta(gt=0)] | _GIBIBYTES | None,
}
SETTINGS = {"settings": shape(OPTION_KEYS)}

UNSET_VARIABLES = (
    # They switch off what is under test.
    *("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"),
    "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC",
    # Under these, work does not stay queued, or streams wait for each other.
    *("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL", "AMD_SERIALIZE_COPY"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS", "GPU_MAX_HW_QUEUES"),
    # Aids to debugging that raise errors of their own, take memory, or rewrite every message.
    *("TORCH_CUDA_SANITIZER", "TORCH_CUDA_CHECK_STRAY_CONTEXT", "PYTORCH_USE_CUDA_DSA"),
    "TORCH_SHOW_CPP_STACKTRACES",
)
"""The cases assume the defaults of these, so no worker inherits them."""

_FIRST_RELEASES = {
    "options in snapshots": "2.3",
    "driver call counts": "2.4",
    "release_lock_on_cudamalloc": "2.4",
    "pools": "2.5",
    "max_non_split_rounding_mb": "2.6",
    "pinned_use_background_threads": "2.6",
    "caching_allocator_enable": "2.6",
    "graph_capture_record_stream_reuse": "2.9",
    "expandable pools": "2.9",
    "pinned statistics": "2.9",
    "use_on_oom": "2.9",
    "pinned_reserve_segment_size_mb": "2.10",
    "per_process_memory_fraction": "2.10",
    "memory metadata": "2.10",
    "pluggable": "2.10",
    "large_segment_size_mb": "2.11",
    "skip_actions": "2.11",
    "no_split": "2.11",
    "dropped lenders": "2.11",
    "throw_on_cudamalloc_oom": "2.12",
    "pinned_free_catch_all": "2.12",
    "pinned_max_cached_size_mb": "2.13",
    "pinned_max_round_threshold_mb": "2.13",
    "expandable_segments_reserve": "2.15",
    "host pools": "2.16",
}
"""From this release on, a torch without the feature is broken."""
_NOT_PROBED = {
    "pluggable": "pluggable MemPool that may meet expandable segments",
    "dropped lenders": "way to forget a use_on_oom pool that has gone",
}


def settings_of(call: Call) -> Settings:
    return Settings(**call["settings"])


def environment_for(settings: str, variable: str | None = None) -> dict[str, str | None]:
    """The settings are in that one variable, or else in all that torch may read."""
    unset = dict.fromkeys([*UNSET_VARIABLES, *ALLOCATOR_VARIABLES])
    return unset | dict.fromkeys([variable] if variable else ALLOCATOR_VARIABLES, settings)


def begin_script(listing: Listing, settings: str, variable: str | None = None) -> None:
    """The script gets the same environment as a worker, in the shell of this run."""
    for name in ALLOCATOR_VARIABLES:
        if name == (variable or "PYTORCH_CUDA_ALLOC_CONF") or name in os.environ:
            listing.environment[name] = settings if variable in (None, name) else None
    listing.environment |= {name: None for name in UNSET_VARIABLES if name in os.environ}


def worker_for(call: Call, requests: Iterable[int]) -> WorkerSpec:
    """It allows for as much memory as the requests could take, were nothing reused."""
    settings = settings_of(call)
    memory = sum(map(settings.footprint, requests))
    environment = environment_for(str(settings), call.get("variable")) | THREE_STREAMS
    return WorkerSpec(environment, memory=memory, uses_peer=call.get("other_card", False))


def worker_on_one_connection(call: Call, requests: Iterable[int], exclusive: bool = False) -> WorkerSpec:
    """A new one, whose context is cheap. Its streams may wait for each other."""
    spec = worker_for(call, requests)
    return replace(spec, environment={**spec.environment, **ONE_STREAM}, fresh=True, exclusive=exclusive)


def cover_settings(call: Call, verdict: Verdict) -> None:
    verdict.cover(mode_of(call["settings"]), *call["settings"].keys() & LATER_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class SegmentModeIgnored(Problem):
    quantity = "expandable"
    got: list[bool]
    expected: bool

    def sentence(self) -> str:
        return f"expandable = {self.got}, expected {[self.expected]}"

    def assertion(self) -> Iterator[str]:
        yield 'block = torch.empty(1, device="cuda")'
        yield 'kinds = {segment["is_expandable"] for segment in torch.cuda.memory._snapshot()["segments"]}'
        yield f"assert kinds == {{{self.expected}}}, kinds"


def check_segment_mode(call: Call, segment_kinds: list[bool], verdict: Verdict) -> None:
    """torch may ignore expandable_segments with no more than a warning."""
    cover_settings(call, verdict)
    if segment_kinds != [expected := call["settings"]["expandable_segments"]]:
        with verdict.aside():
            report_problem(SegmentModeIgnored(got=segment_kinds, expected=expected), verdict)


def _has_expandable(device: Device) -> bool:
    """Where torch should have them, ignoring the setting is a failure. Elsewhere they may be backported."""
    if device.backend != "rocm":
        return True
    built_for = int(device.environment["torch_toolkit"].partition(".")[0])
    return built_for >= 7 and not is_before(device, "2.12")


def is_before(device: Device, release: str) -> bool:
    """The nightlies that led up to a release count as before it."""
    return Version(device.environment["torch"]) < Version(f"{release}rc1")


def failure_of(probe: Prober, run: Run, call: Call, spec: WorkerSpec) -> WorkerFailure | None:
    try:
        probe(run, call, spec)
    except WorkerFailure as failure:
        return failure
    return None


def refusal_of(probe: Prober, run: Run, call: Call, spec: WorkerSpec) -> str:
    """The exception that a call raises here, if any. A crash or a hang is left for the cases to meet."""
    failure = failure_of(probe, run, call, spec)
    return str(failure).partition("\n")[0] if failure and failure.kind == "exception" else ""


def probe_allocator(device: Device, probe: Prober) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the absent features with their reasons: those that this release may lack, and the others."""
    spec = worker_for({"settings": MODES["expandable"]}, ())
    may_lack = [feature for feature, release in _FIRST_RELEASES.items() if is_before(device, release)]
    call = {"try_expandable": not _has_expandable(device), "may_lack": may_lack}
    seen = probe("gpucts_cases.kits.worker.gpu:probe_allocator", call, spec)
    release = f"torch {device.environment['torch']}"
    absent = seen["lacking"] | {feature: what for feature, what in _NOT_PROBED.items() if feature in may_lack}
    missing = {feature: f"{release} has no {what}" for feature, what in absent.items()}
    lacking = {feature: missing.pop(feature) for feature in may_lack if feature in missing}
    if device.peer is None:
        lacking["second card"] = "this process sees only one GPU"
    if not seen["peer_access"]:
        lacking["peer access"] = "it needs a second GPU that can reach this one"
    if seen["ignores_expandable"]:
        remedy = "it needs torch 2.12, built for ROCm 7.0"
        lacking["expandable"] = f"{release} ignores expandable_segments:True; {remedy}"
    if seen["has_profiler_threads"]:
        failure = failure_of(probe, "gpucts_cases.kits.worker.gpu:exit_unused", {}, spec)
        if failure and failure.kind == "hang":
            lacking["orderly exits"] = "a forked worker waits for ever for a thread of AMD's profiler library"
    if device.stand_in:
        lacking["kernels"] = "none run on the stand-in, so contents are written and read by copy"
    return lacking, missing
