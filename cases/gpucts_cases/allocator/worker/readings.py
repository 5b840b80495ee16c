"""The names that experiments' lines may use. A script copies those that it needs."""

# ruff: noqa: F401
import ctypes
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch.autograd import profiler_legacy

from gpucts.host import Host
from gpucts_cases.allocator.worker.fault_injector import FaultInjector
from gpucts_cases.allocator.worker.mappings import driver_of
from gpucts_cases.allocator.worker.pinned import pinned_statistics
from gpucts_cases.allocator.worker.placement import placements, placements_elsewhere, placements_in_a_pool
from gpucts_cases.allocator.worker.pluggable import pluggable_allocator_of
from gpucts_cases.allocator.worker.snapshots import block_at
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, process_counters
from gpucts_cases.kits.worker.slow_work import keep_busy

_SUMMARY_ROWS = {"Allocated memory": "allocated_bytes", "GPU reserved memory": "reserved_bytes"}
_ACTIONS = ("alloc", "free_requested", "free_completed", "snapshot")
_REGION = "Torch-Compiled Region: 0/0"
_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def capacity() -> int:
    return int(torch.cuda.get_device_properties("cuda").total_memory)


def address_space() -> int:
    return process_counters()[ADDRESS_SPACE]


def raises(kinds: Any, function: Callable[..., object], *arguments: object) -> bool:
    try:
        function(*arguments)
    except kinds:
        return True
    return False


def runs_out(size: int, raw: bool = False) -> bool:
    def request() -> object:
        return (
            torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(size))
            if raw
            else empty(size)
        )

    return raises(torch.cuda.OutOfMemoryError, request)


def early_rejections() -> int:
    return int(torch.cuda.memory_stats().get("num_oom_rejections", 0))


def oom_errors() -> int:
    return int(torch.cuda.memory_stats()["num_ooms"]) + early_rejections()


def cache_blocks(count: int, size: int) -> int:
    """Returns the bytes that are then reserved."""
    blocks = [empty(size) for _ in range(count)]
    blocks.clear()
    return torch.cuda.memory_reserved()


@contextmanager
def memory_limit(size: int, usual_fraction: float) -> Iterator[None]:
    torch.cuda.set_per_process_memory_fraction(size / capacity())
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(usual_fraction)


@contextmanager
def caching_disabled() -> Iterator[None]:
    torch.cuda.caching_allocator_enable(False)
    try:
        yield
    finally:
        torch.cuda.caching_allocator_enable(True)


def shown_options() -> dict[str, Any]:
    """Without the text that was last given."""
    return {
        name: value
        for name, value in torch.cuda.memory._snapshot()["allocator_settings"].items()
        if name.islower()
    }


def memory_infos() -> list[tuple[int, int]]:
    others = (
        [torch.accelerator.get_memory_info()]
        if hasattr(getattr(torch, "accelerator", None), "get_memory_info")
        else []
    )
    return [torch.cuda.mem_get_info(), *others]


def summary_agrees() -> bool:
    """Whether memory_summary shows the current figures, to the unit that it has chosen."""
    summary, statistics = torch.cuda.memory_summary(), torch.cuda.memory_stats()
    for title, name in _SUMMARY_ROWS.items():
        row = re.search(rf"{title} *\| *(\d+) (\w+)", summary)
        if not row or int(row[1]) != statistics[f"{name}.all.current"] // _UNITS[row[2]]:
            return False
    return True


@contextmanager
def annotated(found: dict[str, int]) -> Iterator[None]:
    """A compiled region is marked only under a profiler. The legacy one needs no CUPTI."""
    torch.cuda.memory._set_memory_metadata("our metadata")
    with (
        profiler_legacy.profile(profile_memory=True) as profile,
        torch._C._profiler._RecordFunctionFast(_REGION),
        torch.autograd.profiler.record_function("our annotation"),
    ):
        yield
    torch.cuda.memory._set_memory_metadata("")
    requests = (event for event in profile.function_events if event.name == "aten::empty")
    found["bytes profiled"] = sum(event.device_memory_usage for event in requests)


def count_history() -> dict[str, int]:
    snapshot = torch.cuda.memory._snapshot()
    events = snapshot["device_traces"][torch.cuda.current_device()]
    requests = [each for each in events if each["action"] == "alloc"]
    return {
        "entries": len(events),
        **{f"{action} entries": sum(each["action"] == action for each in events) for action in _ACTIONS},
        "requests out of order": sum(
            later["size"] != each["size"] % 512 + 1 for each, later in pairwise(requests)
        ),
        "requests in a compiled region": sum(each.get("compile_context") == _REGION for each in requests),
        "requests with a stack": sum(bool(each.get("frames")) for each in requests),
        "requests with metadata": sum(each.get("user_metadata") == "our metadata" for each in requests),
        "annotations": sum(
            each["name"] == "our annotation" for each in snapshot.get("external_annotations", ())
        ),
    }


def heap_in_use() -> int:
    """The bytes that malloc has handed out, by glibc's mallinfo, whose fields wrap at 4 GiB."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_uint * 10),)

    mallinfo = ctypes.CFUNCTYPE(Info)(("mallinfo", ctypes.CDLL(None)))
    _, _, _, _, mapped, _, _, on_the_heap, _, _ = mallinfo().counts
    return int(mapped + on_the_heap)


def virtual_allocator(host: Host) -> Any:
    return pluggable_allocator_of(host.backend, str(host.library), host.index).for_a_pool(virtual=True)


def can_be_shared(block: torch.Tensor) -> bool:
    try:
        *_, counters, offset, _, _ = block.untyped_storage()._share_cuda_()
    except RuntimeError:
        return False
    torch.UntypedStorage._release_ipc_counter_cuda(counters, offset)
    return True


def pinned_bytes() -> int:
    found = pinned_statistics(required=False)
    return found.held[0] if found else 0


def empty_host_cache(patience: float) -> None:
    """A background thread may hold a block for a moment, so this tries again for `patience` seconds."""
    deadline = time.monotonic() + patience
    torch._C._host_emptyCache()
    while pinned_bytes() and time.monotonic() < deadline:
        time.sleep(0.001)
        torch._C._host_emptyCache()


def comes_back(address: int, size: int) -> bool:
    """Whether a pinned request gets that address within four seconds."""
    held = []  # a block that was freed here would be handed out again first
    for power in range(13):
        held.append(pinned(size))
        if held[-1].data_ptr() == address:
            return True
        time.sleep(2**power / 2000)
    return pinned(size).data_ptr() == address


def count_host_allocs(host: Host, size: int) -> int:
    hip = (driver_of(host), str(host.library)) if host.backend == "rocm" else ()
    injector = FaultInjector(["cudaHostAlloc"], *hip)
    try:
        pinned(size)
    finally:
        injector.close()
    return injector.calls["cudaHostAlloc"]
