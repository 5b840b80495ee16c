"""Reads the allocator's trace, segments, statistics and options. Scripts assert with these too."""

import functools
from typing import Any

import torch

from gpucts_cases.allocator.worker.blocks import streams_of
from gpucts_cases.allocator.worker.pools import pool_numbers
from gpucts_reference.allocator.ledger import Ledger
from gpucts_reference.allocator.observation import Segment, TraceEvent
from gpucts_reference.problems import Problem


def restart_trace(**limit: Any) -> None:
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", **limit)


def read_trace(snapshot: Any = None) -> list[TraceEvent]:
    events = (snapshot or torch.cuda.memory._snapshot())["device_traces"][torch.cuda.current_device()]
    return [
        (each["action"], each.get("addr", 0), each["size"]) for each in events if each["action"] != "snapshot"
    ]


def read_segments(snapshot: Any = None) -> list[Segment]:
    gpu = torch.cuda.current_device()
    streams = {stream.cuda_stream: number for number, stream in enumerate(streams_of(gpu))}
    return [
        Segment(
            address=each["address"],
            size=each["total_size"],
            stream=streams.get(each["stream"], -1),
            pool=pool_numbers.get(tuple(pool), -1) if any(pool := each["segment_pool_id"]) else None,
            large=each["segment_type"] == "large",
            expandable=each["is_expandable"],
            blocks=[(b["address"], b["size"], b["requested_size"], b["state"]) for b in each["blocks"]],
        )
        for each in (snapshot or torch.cuda.memory._snapshot())["segments"]
        if each["device"] == gpu
    ]


def replay_trace() -> list[Problem]:
    """Where the trace contradicts itself, or the snapshot."""
    ledger = Ledger()
    problems = [problem for event in read_trace() for problem in ledger.enter(*event)]
    return [*problems, *ledger.compare(read_segments())]


def segment_at(address: int) -> Segment:
    return next(each for each in read_segments() if 0 <= address - each.address < each.size)


def block_at(address: int) -> dict[str, Any]:
    """The snapshot's block that starts there, or else an empty table."""
    blocks = (block for segment in torch.cuda.memory._snapshot()["segments"] for block in segment["blocks"])
    return next((block for block in blocks if block["address"] == address), {})


def awaits_its_streams(address: int) -> bool:
    return block_at(address).get("state") in ("active_pending_free", "active_awaiting_free")


def statistic(name: str, gpu: int, current_gpu: int = -1) -> int:
    """A key of memory_stats(), or a function such as memory_allocated. By default, of torch.cuda."""
    api: Any = torch.accelerator if name.startswith("accelerator.") else torch.cuda
    name = name.removeprefix("accelerator.")
    with torch.cuda.device(current_gpu):
        statistics = api.memory_stats(gpu)
        return int(statistics[name] if name in statistics else getattr(api, name)(gpu))


def allocation_counts(gpu: int) -> Any:
    return torch.cuda.memory_stats_as_nested_dict(gpu)["allocation"]


def current_options() -> dict[str, Any]:
    """Those that a snapshot shows, in the form in which they are set. None is the default."""
    shown = torch.cuda.memory._snapshot()["allocator_settings"]
    return {
        "expandable_segments": shown["expandable_segments"],
        "max_split_size_mb": shown["max_split_size"] >> 20 if 0 < shown["max_split_size"] < 2**60 else None,
        "roundup_power2_divisions": max(shown["roundup_power2_divisions"].values()) or None,
        "garbage_collection_threshold": shown["garbage_collection_threshold"] or None,
    }


def take_oom_observer_calls() -> int:
    """Since the last question, to whichever of two observers has had fewer."""
    count = min(map(len, _oom_logs()))
    for log in _oom_logs():
        log.clear()
    return count


@functools.cache
def _oom_logs() -> tuple[list[object], list[object]]:
    """Observers cannot be detached, so a process keeps them."""
    logs: tuple[list[object], list[object]] = [], []
    for log in logs:
        torch._C._cuda_attach_out_of_memory_observer(functools.partial(_note_oom, log))  # type: ignore[attr-defined]
    return logs


def _note_oom(log: list[object], *event: object) -> None:
    """An observer is there to look at the allocator, so no lock may keep it out."""
    log.append((*event, torch.cuda.memory_allocated()))
