"""Selects the GPU, and probes what this torch's allocator has."""

import inspect
from pathlib import Path
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import Driver
from gpucts_cases.kits.worker.counters import DEVICE_MEMORY
from gpucts_cases.kits.worker.options import LATER_FUNCTIONS, LATER_OPTIONS, mode_of
from gpucts_cases.kits.worker.remote import Remote


def select_gpu(call: Call, host: Host) -> None:
    host.need(mode_of(call["settings"]), *call["settings"])
    torch.cuda.set_device(host.index)
    torch.cuda.empty_cache()  # whatever this worker's last call left


def other_gpu_of(call: Call, host: Host) -> int:
    """For torch.cuda.device, which takes -1 to mean the current GPU."""
    return host.peer if call.get("other_card") and host.peer is not None else -1


def all_segments() -> list[dict[str, Any]]:
    """Not by memory_snapshot(), which can end the process: see the entry snapshot-steals-references."""
    return list(torch.cuda.memory._snapshot()["segments"])


def gpu_counter() -> dict[str, int]:
    free, total = torch.cuda.mem_get_info()
    return {DEVICE_MEMORY: total - free}


def segment_kinds() -> list[bool]:
    return sorted({segment["is_expandable"] for segment in all_segments()})


def probe_allocator(call: Call, host: Host) -> Observation:
    torch.cuda.init()
    ignores_expandable = False
    if call["try_expandable"]:
        torch.empty(1, device=host.torch_device)
        ignores_expandable = segment_kinds() != [True]
    lacking = {}
    if not hasattr(torch.cuda, "MemPool"):
        lacking["pools"] = lacking["expandable pools"] = "torch.cuda.MemPool"
    elif "expandable pools" in call["may_lack"] and _refuses_pool(host):
        lacking["expandable pools"] = "MemPool with expandable segments"
    taken = inspect.signature(getattr(torch.cuda, "MemPool", list.clear)).parameters
    lacking |= {name: f"MemPool({name}=True)" for name in ("use_on_oom", "no_split") if name not in taken}
    if not hasattr(torch.cuda, "host_memory_stats"):
        lacking["pinned statistics"] = "host_memory_stats"
    if "num_device_alloc" not in torch.cuda.memory_stats(host.index):
        lacking["driver call counts"] = "statistics num_device_alloc and num_device_free"
    if "allocator_settings" not in torch.cuda.memory._snapshot():
        lacking["options in snapshots"] = "allocator_settings in its snapshots"
    for feature, (name, parameter) in LATER_FUNCTIONS.items():
        function = getattr(torch.cuda.memory, name, None)
        if not function or (parameter and parameter not in inspect.signature(function).parameters):
            lacking[feature] = f"{parameter or name} in torch.cuda.memory"
    host.retire()  # the options stay set
    lacking |= {name: f"option {name}" for name in LATER_OPTIONS if not _knows_option(name)}
    driver = Driver(host.backend, str(host.library), host.index, context=False)  # torch may be wrong
    return {
        "lacking": lacking,
        "ignores_expandable": ignores_expandable,
        "has_profiler_threads": "librocprofiler-sdk" in Path("/proc/self/maps").read_text(),
        "peer_access": host.peer is not None and driver.can_be_accessed_by(host.peer),
    }


def exit_unused(call: Call, host: Host) -> Observation:
    """A second process ends as a script does, without having touched the GPU."""
    return {"exit status": Remote(host, repr).exit()}


def _refuses_pool(host: Host) -> bool:
    torch.cuda.set_device(host.index)
    try:
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            torch.empty(1, device="cuda")
    except RuntimeError as error:
        return "doesn't currently support expandable_segments" in str(error)
    return False


def _knows_option(name: str) -> bool:
    """An error that is not about the option's name is left for the cases to report."""
    try:
        torch.cuda.memory._set_allocator_settings(f"{name}:{LATER_OPTIONS[name]}")
    except (RuntimeError, ValueError) as error:
        return "Unrecognized" not in str(error)
    return True
