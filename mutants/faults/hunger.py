"""Faults that keep every block intact, but need more memory or more calls to the driver."""

from functools import partial

from planting import fault, wrap

counted = partial(fault, subsystem="allocator", device="cuda", cases="cost.count")


def _set_unasked(torch, options):
    @wrap("set_device", torch.cuda)
    def _(real, device):
        real(device)
        torch._C._accelerator_setAllocatorSettings(options)


@counted(compared=True)
def large_blocks_are_never_split(torch):
    """So a smaller request takes a new segment."""
    _set_unasked(torch, "max_split_size_mb:20")


@counted(compared=True)
def requests_are_rounded_up_further(torch):
    """To the next half of a power of two."""
    _set_unasked(torch, "roundup_power2_divisions:2")


@counted(compared=True)
def segments_are_larger(torch):
    """It needs fewer calls to the driver, and more memory."""
    _set_unasked(torch, "large_segment_size_mb:128")


@counted()
def idle_segments_are_not_reused(torch):
    """They go back to the driver before each large request."""

    @wrap("empty", torch)
    def _(real, size, **named):
        if named.get("device") == "cuda" and size > 2**20:
            torch.cuda.empty_cache()
        return real(size, **named)


@counted()
def pinned_blocks_are_not_reused(torch):
    """Each batch pins new memory."""

    @wrap("empty", torch)
    def _(real, *arguments, **named):
        if named.get("pin_memory"):
            torch._C._host_emptyCache()
        return real(*arguments, **named)
