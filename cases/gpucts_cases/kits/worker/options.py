"""The features of torch's allocator that a call's settings ask for."""

from collections.abc import Mapping
from typing import Any

LATER_OPTIONS = {
    "max_non_split_rounding_mb": 32,
    "release_lock_on_cudamalloc": True,
    "large_segment_size_mb": 20,
    "graph_capture_record_stream_reuse": False,
    "per_process_memory_fraction": 1.0,
    "throw_on_cudamalloc_oom": False,
    "expandable_segments_reserve": 1.125,
    "pinned_use_background_threads": False,
    "pinned_reserve_segment_size_mb": 1,
    "pinned_max_cached_size_mb": 2**20,
    "pinned_max_round_threshold_mb": 2**20,
    "pinned_free_catch_all": False,
}
"""The options that older releases refuse, each with a value to try."""
LATER_FUNCTIONS = {
    "caching_allocator_enable": ("caching_allocator_enable", None),
    "host pools": ("HostMemPool", None),
    "skip_actions": ("_record_memory_history_impl", "skip_actions"),
    "memory metadata": ("_set_memory_metadata", None),
}
"""By feature, a name in torch.cuda.memory that older releases lack, or one of its parameters."""


def mode_of(settings: Mapping[str, Any]) -> str:
    return "expandable" if settings["expandable_segments"] else "classic"


def pools_for(settings: Mapping[str, Any]) -> str:
    return "expandable pools" if settings["expandable_segments"] else "pools"
