"""Chooses the allocator's options over their whole ranges, and reads those that the user has set."""

import os
import re
from collections.abc import Collection, Iterable
from random import Random
from typing import Any

import msgspec

from gpucts_cases.kits.segments import OPTION_KEYS
from gpucts_cases.kits.shapes import require, shape

_DIVISIONS = [2**bits for bits in range(7)]
VALUES: dict[str, list[Any]] = {
    "large_segment_size_mb": [12, 20, 34, 64],
    "max_split_size_mb": [21, 24, 40, 65, 128, 512],
    "max_non_split_rounding_mb": [21, 32, 100, 512],
    "roundup_power2_divisions": _DIVISIONS,
    "garbage_collection_threshold": [0.001, 0.1, 0.4, 0.6, 0.999],
    "release_lock_on_cudamalloc": [False, True],
    "graph_capture_record_stream_reuse": [False, True],
    "per_process_memory_fraction": [0.09, 0.1, 0.5, 1.0],
    "throw_on_cudamalloc_oom": [False, True],
    "expandable_segments_reserve": [0.25, "4G", 1.125, 3.0],
    "pinned_use_cuda_host_register": [False, True],
    "pinned_num_register_threads": [1, 2, 8, 128],
    "pinned_use_background_threads": [False, True],
    "pinned_reserve_segment_size_mb": [1, 7, 32],
    "pinned_max_cached_size_mb": [1, 3, 8],
    "pinned_max_round_threshold_mb": [1, 3, 8],
    "pinned_free_catch_all": [False, True],
}
"""From one end of each option's range to the other."""
_AT_LEAST_A_LARGE_SEGMENT = ("max_split_size_mb", "max_non_split_rounding_mb")
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""In the order in which torch prefers them."""


def some_options(
    random: Random, names: Iterable[str], others: dict[str, Any], switches_on: bool = False
) -> dict[str, Any]:
    """Values for these options that torch accepts beside `others`."""
    chosen = {name: random.choice(VALUES[name]) for name in names}
    if switches_on:
        chosen |= {name: True for name in chosen if chosen[name] is False}
    if "roundup_power2_divisions" in chosen and random.random() < 0.4:
        ends = sorted(random.sample([2**bits for bits in range(1, 11)], random.randint(0, 3)))
        chosen["roundup_power2_divisions"] = (
            f"[{','.join(f'{end}:{random.choice(_DIVISIONS)}' for end in [*ends, '>'])}]"
        )
    together = others | chosen
    for name in _AT_LEAST_A_LARGE_SEGMENT:
        if name in together and together[name] <= (segment := together.get("large_segment_size_mb", 0)):
            chosen[name] = segment + together[name]
    return chosen


def own_options(lacking: Collection[str]) -> dict[str, Any]:
    """Those in this run's environment, with `backend` if it is set. Raises ValueError for a wrong one."""
    return parse_options(own_text(lacking))


def own_text(lacking: Collection[str]) -> str:
    return next((os.environ[name] for name in _VARIABLES if os.environ.get(name) and name not in lacking), "")


def parse_options(text: str) -> dict[str, Any]:
    pairs = re.findall(r"([^,:]+):?(\[.*?\]|[^,]*)", re.sub(r"\s", "", text))
    options = {name.replace("_hip", "_cuda"): value for name, value in pairs}
    backend = options.pop("backend", "native").replace("hip", "cuda")
    require(backend in ("native", "cudaMallocAsync"), f"unknown backend {backend}")
    keys = {f"{key.rstrip('?')}?": kind for key, kind in OPTION_KEYS.items()}
    typed = {name: _typed(value) for name, value in options.items()}
    msgspec.convert(typed, shape(keys))
    return typed if backend == "native" else typed | {"backend": backend}


def _typed(value: str) -> Any:
    try:
        return msgspec.json.decode(value.lower())
    except msgspec.DecodeError:
        return float(value) if re.fullmatch(r"\.\d+", value) else value
