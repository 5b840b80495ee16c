"""Faults in the allocator's options, its other functions, and the other ways in and out."""

import collections
import ctypes
import os
import re
import weakref

from hooks import beneath_torch
from misread_options import misread
from planting import around, wrap

in_options = beneath_torch("options and not workloads", subsystem="allocator")
in_history = beneath_torch("history", subsystem="allocator")
in_programs = beneath_torch("(programs or another_card)", subsystem="allocator")


@in_options
def large_segments_ignored_at_run_time(torch):
    misread(torch, "large_segment_size_mb", at_start=False)


@in_options
def max_split_is_doubled(torch):
    misread(torch, "max_split_size_mb", lambda text: 2 * int(text))


@in_options
def non_split_rounding_ignored(torch):
    misread(torch, "max_non_split_rounding_mb")


@in_options
def garbage_collected_too_early(torch):
    misread(torch, "garbage_collection_threshold", lambda text: float(text) / 4)


@in_options
def divisions_stop_at_eight(torch):
    misread(torch, "roundup_power2_divisions", lambda text: re.sub(r"\b(16|32|64)\b(?!:)", "8", text))


@in_options
def fraction_in_the_variable_ignored(torch):
    misread(torch, "per_process_memory_fraction")


@in_options
def capture_reuse_ignored(torch):
    misread(torch, "graph_capture_record_stream_reuse")


@in_options
def capture_reuse_forgets_all_but_one_reader(torch):
    recorded = set()

    @around(torch.Tensor, "record_stream")
    def _(tensor, real, stream):
        if not torch.cuda.is_current_stream_capturing():
            return real(stream)
        if tensor.data_ptr() not in recorded:
            recorded.add(tensor.data_ptr())
            real(stream)
        return None

    @around(torch.cuda.CUDAGraph, "capture_begin")
    def _(graph, real, *arguments, **named):
        recorded.clear()
        real(*arguments, **named)


@in_options
def host_register_ignored(torch):
    misread(torch, "pinned_use_cuda_host_register")


@in_options
def pinned_reserve_ignored(torch):
    misread(torch, "pinned_reserve_segment_size_mb")


@in_options
def value_out_of_range_accepted(torch):
    @wrap("_set_allocator_settings", torch.cuda.memory)
    def _(real, text):
        try:
            real(text)
        except (RuntimeError, ValueError) as error:
            if "Unrecognized" in str(error):
                raise


@in_options
def old_alias_gives_allocated_memory(torch):
    torch.cuda.max_memory_cached = torch.cuda.max_memory_allocated


@in_options
def summary_swaps_two_rows(torch):
    @wrap("memory_summary", torch.cuda)
    def _(real, *arguments):
        return (
            real(*arguments)
            .replace("Allocated memory", "Allocated")
            .replace("Non-releasable memory", "Allocated memory")
        )


@in_options
def cache_cannot_be_switched_off(torch):
    torch.cuda.caching_allocator_enable = lambda value=True: None


@in_history
def history_gathers_stacks_only_for_blocks(torch):
    @wrap("_cuda_record_memory_history", torch._C)
    def _(real, enabled, context, *rest):
        real(enabled, "state" if context == "alloc" else context, *rest)


@in_history
def history_skips_only_frees(torch):
    @wrap("_cuda_record_memory_history", torch._C)
    def _(real, *arguments):
        real(*arguments[:-1], [action for action in arguments[-1] if action.startswith("free")])


@beneath_torch("unspecified", subsystem="allocator")
def refused_share_keeps_the_block(torch):
    @around(torch.UntypedStorage, "_share_cuda_")
    def _(storage, real):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(storage))
        return real()


@in_options
def free_in_a_capture_is_forgotten(torch):
    """Those that wait for the capture's end are lost beyond the first sixteen."""
    made = collections.deque(maxlen=32)

    @wrap("empty", torch)
    def _(real, *arguments, **named):
        made.append(weakref.ref(tensor := real(*arguments, **named)))
        return tensor

    @around(torch.cuda.CUDAGraph, "capture_begin")
    def _(graph, real, *arguments, **named):
        for tensor in [*filter(lambda each: each is not None, (reference() for reference in made))][16:]:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        real(*arguments, **named)


@beneath_torch("async_options", subsystem="allocator")
def async_copy_between_gpus_is_short(torch):
    @around(torch.Tensor, "to")
    def _(tensor, real, device):
        copy = real(device)
        copy[-1:].fill_(0)
        return copy


@beneath_torch("history_limits", subsystem="allocator")
def new_history_limit_is_added_to_the_old(torch):
    limits = []

    @wrap("_cuda_record_memory_history", torch._C)
    def _(real, enabled, context, stacks, limit, *rest):
        limits[:] = [*limits, limit] if enabled else []
        real(enabled, context, stacks, sum(limits) or limit, *rest)


@in_options
def upload_records_no_event(torch):
    """The driver is called directly, so the pinned block goes back to the cache at once."""

    @around(torch.Tensor, "copy_")
    def _(target, real, source, non_blocking=False):
        if not (non_blocking and target.is_cuda and source.is_pinned()):
            return real(source, non_blocking=non_blocking)
        words = (
            target.data_ptr(),
            source.data_ptr(),
            source.nbytes,
            1,
            torch.cuda.current_stream().cuda_stream,
        )
        ctypes.CDLL(None).cudaMemcpyAsync(*map(ctypes.c_uint64, words))
        return target


@in_options
def raw_request_ignores_the_limit(torch):
    @wrap("caching_allocator_alloc", torch.cuda)
    def _(real, *arguments, **named):
        fraction = torch.cuda.get_per_process_memory_fraction()
        torch.cuda.set_per_process_memory_fraction(1.0)
        try:
            return real(*arguments, **named)
        finally:
            torch.cuda.set_per_process_memory_fraction(fraction)


@in_options
def old_reset_leaves_the_peak(torch):
    torch.cuda.reset_max_memory_cached = torch.cuda.reset_max_memory_allocated = lambda: None


@in_history
def ended_history_is_archived(torch):
    """The entries move to a list that nothing empties."""
    archive = []

    @wrap("_cuda_record_memory_history", torch._C)
    def _(real, enabled, *rest):
        if enabled is None and torch.cuda.is_initialized():
            archive.append(bytes(200 * sum(map(len, torch.cuda.memory._snapshot()["device_traces"]))))
        real(enabled, *rest)


@in_options
def pool_counts_a_user_twice(torch):
    @around(torch.cuda.MemPool, "use_count")
    def _(pool, real):
        return 2 * real() - 1


@in_options
def count_of_live_blocks_is_too_narrow(torch):
    @wrap("memory_allocated", torch.cuda)
    def _(real, *arguments):
        blocks = torch.cuda.memory_stats(*arguments).get("allocation.all.current", 0)
        return real(*arguments) - 512 * (blocks - blocks % 2**10)


@in_options
def statistics_of_a_missing_gpu_are_the_last_ones(torch):
    @wrap("_cuda_memoryStats", torch._C)
    def _(real, device):
        return real(min(device, torch.cuda.device_count() - 1))


@in_options
def empty_raw_request_takes_a_block(torch):
    @wrap("caching_allocator_alloc", torch.cuda)
    def _(real, size, *arguments, **named):
        return real(size or 1, *arguments, **named)


@beneath_torch("same_placement", subsystem="allocator")
def placement_depends_on_the_process(torch):
    """Blocks are padded against cache conflicts, by an amount that is drawn for each process."""

    @wrap("empty", torch)
    def _(real, size, **named):
        padded = isinstance(size, int) and named.get("device") == "cuda"
        return real(size + 512 * (os.getpid() % 997), **named)[:size] if padded else real(size, **named)


@beneath_torch("first_use", subsystem="allocator")
def accelerator_statistics_start_the_gpu(torch):
    @wrap("max_memory_reserved", torch.accelerator)
    def _(real, *arguments):
        torch.cuda.init()
        return real(*arguments)


@in_programs
def accelerator_resets_both_kinds(torch):
    @wrap("reset_peak_memory_stats", torch.accelerator)
    def _(real, *arguments):
        real(*arguments)
        torch.accelerator.reset_accumulated_memory_stats(*arguments)


@in_programs
def accelerator_reports_the_current_as_the_peak(torch):
    torch.accelerator.max_memory_reserved = torch.accelerator.memory_reserved


@in_programs
def storage_resize_drops_its_last_word(torch):
    @around(torch.UntypedStorage, "resize_")
    def _(storage, real, size):
        kept = min(size, storage.nbytes()) // 8 * 8
        real(size)
        if kept and storage.is_cuda:
            torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)[kept - 8 : kept].fill_(0)
        return storage


@in_programs
def failed_storage_resize_has_freed_the_block(torch):
    @around(torch.UntypedStorage, "resize_")
    def _(storage, real, size):
        try:
            return real(size)
        except torch.cuda.OutOfMemoryError:
            real(0)
            raise


@in_programs
def export_keeps_a_reference(torch):
    exported = []

    @around(torch.Tensor, "__dlpack__")
    def _(tensor, real, **named):
        exported.append(tensor)
        return real(**named)


@in_programs
def import_never_calls_the_deleter(torch):
    @wrap("_from_dlpack", torch._C)
    def _(real, capsule):
        tensor = real(capsule)
        if tensor.dtype == torch.int64:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        return tensor


@in_programs
def oom_message_gives_reserved_as_allocated(torch):
    @wrap("empty", torch)
    def _(real, *arguments, **named):
        try:
            return real(*arguments, **named)
        except torch.cuda.OutOfMemoryError as error:
            reserved = f"{torch.cuda.memory_reserved() / 2**20:.2f} MiB is allocated by"
            raise type(error)(re.sub(r"[\d.]+ \w+ is allocated by", reserved, str(error))) from None


@in_programs
def pinned_blocks_wait_for_empty_cache(torch):
    """Those that were uploaded in passing are not reused until then."""
    waiting = []

    @around(torch.Tensor, "copy_")
    def _(target, real, source, non_blocking=False):
        if non_blocking and source.device.type == "cpu" and len(source) == 8:
            waiting.append(source)
        return real(source, non_blocking=non_blocking)

    @wrap("_host_emptyCache", torch._C)
    def _(real):
        waiting.clear()
        real()


@beneath_torch("(programs or another_card)", subsystem="allocator", after="gpucts_cases.driver")
def graph_keeps_the_memory_that_it_saw(driver):
    """A replay writes to the old physical memory, so nothing arrives once a range has been mapped anew."""
    import torch

    unmaps = []

    @around(driver.Driver, "unmap")
    def _(self, real, *arguments):
        unmaps.append(arguments)
        real(*arguments)

    @around(driver.Driver, "address_free")
    def _(self, real, *arguments):
        unmaps.remove(arguments)
        real(*arguments)

    @around(torch.cuda.CUDAGraph, "capture_end")
    def _(graph, real):
        real()
        graph.unmaps_seen = len(unmaps)

    @around(torch.cuda.CUDAGraph, "replay")
    def _(graph, real):
        if graph.unmaps_seen >= len(unmaps):
            real()
