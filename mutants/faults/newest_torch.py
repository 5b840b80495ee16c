"""Faults in the options and functions that only the newest torch on the CUDA stand-in has."""

from hooks import beneath_torch
from misread_options import misread
from planting import wrap

in_options = beneath_torch("options", subsystem="allocator")


@in_options
def pinned_rounding_threshold_ignored(torch):
    misread(torch, "pinned_max_round_threshold_mb")


@in_options
def pinned_cache_limit_is_doubled(torch):
    misread(torch, "pinned_max_cached_size_mb", lambda text: 2 * int(text))


@in_options
def address_reserve_ignored(torch):
    misread(torch, "expandable_segments_reserve")


@in_options
def early_rejection_ignored(torch):
    misread(torch, "throw_on_cudamalloc_oom")


@in_options
def host_pool_is_the_common_cache(torch):
    @wrap("_host_beginAllocateCurrentThreadToPool", torch.cuda.memory)
    def _(real, *arguments):
        real(*arguments)
        torch._C._host_endAllocateCurrentThreadToPool(*arguments)

    torch.cuda.memory._host_endAllocateCurrentThreadToPool = lambda pool: None
