"""Faults in what programs use beside plain blocks: pools, pinned memory, settings, histories and fork."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading

from hooks import beneath_torch, capturing, replace
from planting import around, wrap

OUT_OF_MEMORY, NOT_READY = 2, 600


def _word(address):
    return ctypes.c_uint64.from_address(address).value


@beneath_torch("programs", subsystem="allocator")
def lending_pool_forgets_no_split(torch):
    """The options are an if and an else, so a use_on_oom pool splits segments in spite of no_split."""
    real = torch.cuda.MemPool.__init__

    def init(self, allocator=None, use_on_oom=False, no_split=False):
        real(self, allocator, use_on_oom, no_split and not use_on_oom)

    torch.cuda.MemPool.__init__ = init


@beneath_torch("(programs or another_card)", subsystem="allocator")
def pluggable_free_is_told_the_latest_size(torch):
    """One size is kept for the whole allocator, so its free function hears that of the newest allocation."""
    size_t, pointer, kept = ctypes.c_size_t, ctypes.c_void_p, []
    allocator = ctypes.CFUNCTYPE(pointer, size_t, ctypes.c_int, pointer)
    releaser = ctypes.CFUNCTYPE(None, pointer, size_t, ctypes.c_int, pointer)

    @wrap("_cuda_customAllocator", torch._C)
    def _(real, allocate, free):
        latest = [0]

        def noting(size, device, stream):
            latest[0] = size
            return allocator(allocate)(size, device, stream)

        def freeing(address, size, device, stream):
            releaser(free)(address, latest[0], device, stream)

        kept.append(pair := (allocator(noting), releaser(freeing)))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pair))
        return real(*(ctypes.cast(function, pointer).value for function in pair))


@beneath_torch("async_backend", subsystem="allocator")
def async_backend_ignores_the_cap(torch):
    """With cudaMallocAsync the memory fraction is accepted, and never checked."""

    @wrap("_cuda_setMemoryFraction", torch._C)
    def _(real, fraction, device):
        real(1.0 if torch._C._cuda_getAllocatorBackend() == "cudaMallocAsync" else fraction, device)


@beneath_torch("concurrent", subsystem="allocator")
def full_history_drops_the_newest(torch):
    """The ring of trace entries does not wrap, so it holds the first max_entries events, not the last."""
    limit = [sys.maxsize]

    @wrap("_cuda_record_memory_history", torch._C)
    def _(real, enabled, context, stacks, max_entries, *rest):
        real(enabled, context, stacks, sys.maxsize, *rest)
        if enabled:
            limit[0] = max(max_entries, 1)

    @wrap("_cuda_memorySnapshot", torch._C)
    def _(real, *arguments):
        snapshot = real(*arguments)
        snapshot["device_traces"] = [trace[: limit[0]] for trace in snapshot["device_traces"]]
        return snapshot


@beneath_torch("peer_access", subsystem="allocator")
def new_peer_gets_only_the_first_run(torch):
    """When a second card is first let in, the walk over a segment's chunks ends at the first hole."""
    granted, reserved, last = {}, {}, {}

    @replace("cuMemAddressReserve")
    def _(real, address, size, alignment, hint, flags):
        if not (status := real(address, size, alignment, hint, flags)):
            reserved[_word(address)] = size
        return status

    @replace("cuMemAddressFree")
    def _(real, address, size):
        reserved.pop(address, None), granted.pop(address, None), last.pop(address, None)
        return real(address, size)

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        home = next((start for start, length in reserved.items() if 0 <= address - start < length), None)
        cards, card = granted.setdefault(home, set()), ctypes.c_int.from_address(rights + 4).value
        if card not in cards:
            last[home] = card if cards else None  # the first is the owner
            cards.add(card)
        elif last.get(home) == card:
            return 0
        else:
            last[home] = None  # growth begins with the owner
        return real(address, size, rights, count)


@beneath_torch("large_model", subsystem="allocator")
def chunk_table_holds_1024(torch):
    """With 1024 live chunks, such as 2 GiB of small tensors, the next is out of memory in spite of room."""
    live = set()

    @replace("cuMemCreate")
    def _(real, handle, size, wanted, flags):
        if not (status := OUT_OF_MEMORY if len(live) >= 1024 else real(handle, size, wanted, flags)):
            live.add(_word(handle))
        return status

    @replace("cuMemRelease")
    def _(real, handle):
        live.discard(handle)
        return real(handle)


@beneath_torch("other_routes", subsystem="allocator")
def pinned_free_under_busy_card_is_lost(torch):
    """Freeing pinned memory while the default stream is busy is put off, and then never done."""

    @replace("cudaFreeHost")
    def _(real, address):
        if ctypes.CDLL(None).cuStreamQuery(None) != NOT_READY:
            return real(address)
        return None


@beneath_torch("another_card", subsystem="allocator")
def pool_ignores_its_card_argument(torch):
    """use_mem_pool for a card that is not the current one routes the current card's allocations instead."""
    entered = {}

    @wrap("_cuda_beginAllocateCurrentThreadToPool", torch._C, torch.cuda.memory)
    def _(real, device, pool):
        real(torch.cuda.current_device(), pool)
        entered[device, pool] = torch.cuda.current_device()

    @wrap("_cuda_endAllocateToPool", torch._C, torch.cuda.memory)
    def _(real, device, pool):
        real(entered.get((device, pool), device), pool)

    @wrap("_cuda_releasePool", torch._C, torch.cuda.memory)
    def _(real, device, pool):
        real(entered.pop((device, pool), device), pool)


@beneath_torch("concurrent", subsystem="allocator")
def full_history_starts_one_entry_late(torch):
    """Once the history's ring has wrapped, a snapshot lists the oldest entry last."""
    limit = [0]

    @wrap("_cuda_record_memory_history", torch._C)
    def _(real, enabled, context, stacks, max_entries, *rest):
        real(enabled, context, stacks, max_entries, *rest)
        limit[0] = max_entries

    @wrap("_cuda_memorySnapshot", torch._C)
    def _(real, *rest):
        snapshot = real(*rest)
        for trace in snapshot.get("device_traces", ()):
            if trace and len(trace) == limit[0]:
                trace.append(trace.pop(0))
        return snapshot


@beneath_torch("programs and settings", subsystem="allocator")
def settings_seen_before_are_not_applied(torch):
    """Settings are parsed once for each text, so going back to earlier ones at run time changes nothing."""
    parsed = set()

    @wrap("_accelerator_setAllocatorSettings", torch._C)
    def _(real, text):
        if text not in parsed:
            real(text)
            parsed.add(text)


@beneath_torch("programs and shortage", subsystem="allocator")
def new_observer_replaces_the_old(torch):
    """Only the out-of-memory observer that was attached last is called."""
    observers = []

    @wrap("_cuda_attach_out_of_memory_observer", torch._C)
    def _(real, observer):
        if not observers:
            real(lambda *report: observers[-1](*report))
        observers.append(observer)


@beneath_torch("programs and endings", subsystem="allocator")
def forked_child_tears_down_the_pinned_cache(torch):
    """At exit the pinned cache waits for the card. In a forked child that fails, and the child aborts."""
    used = []

    @replace("cudaHostAlloc")
    def _(real, address, size, flags):
        used.append(os.getpid())
        return real(address, size, flags)

    @atexit.register
    def _():
        if used and used[0] != os.getpid():
            os.abort()


@beneath_torch("async_backend", subsystem="allocator")
def async_backend_counts_half(torch):
    """With cudaMallocAsync the allocated bytes are read from one of two pools."""

    @wrap("_cuda_memoryStats", torch._C)
    def _(real, device):
        found = real(device)
        if torch._C._cuda_getAllocatorBackend() == "cudaMallocAsync":
            found["allocated_bytes"]["all"]["current"] //= 2
        return found


@beneath_torch("async_backend", subsystem="allocator")
def async_backend_skips_waits(torch):
    """With cudaMallocAsync one stream does not wait for another's event."""

    @replace("cudaStreamWaitEvent")
    def _(real, stream, event, flags):
        skipped = "cudaMallocAsync" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        return None if skipped and not capturing(stream) else real(stream, event, flags)


@beneath_torch("programs and pinned", subsystem="allocator")
def registering_pins_nothing(torch):
    """Under pinned_use_cuda_host_register the driver reports success, and the memory stays pageable."""
    replace("cudaHostRegister")(lambda real, address, size, flags: None)
    replace("cudaHostUnregister")(lambda real, address: None)


@beneath_torch("programs.classic", subsystem="allocator")
def lending_pool_lends_nothing(torch):
    """use_on_oom is accepted, and has no effect."""

    @around(torch.cuda.MemPool, "__init__")
    def _(self, real, allocator=None, use_on_oom=False, no_split=False):
        real(allocator, False, no_split)


@beneath_torch("programs and (captures or everything)", subsystem="allocator")
def capture_ignores_recorded_streams(torch):
    """record_stream does nothing in a capture, so a block is reused while another branch reads it."""

    @around(torch.Tensor, "record_stream")
    def _(self, real, stream):
        if not (capturing(stream.cuda_stream) and torch.cuda.is_current_stream_capturing()):
            real(stream)


@beneath_torch("programs and (pinned or settings)", subsystem="allocator")
def pinned_peak_reset_clears_the_totals(torch):
    """Resetting the peaks of pinned memory also resets its accumulated figures."""

    @wrap("_cuda_resetPeakHostMemoryStats", torch._C)
    def _(real):
        real()
        torch._C._cuda_resetAccumulatedHostMemoryStats()


@beneath_torch("programs and settings", subsystem="allocator")
def settings_lift_the_cap(torch):
    """A change of the settings at run time puts the memory fraction back to 1."""

    @wrap("_accelerator_setAllocatorSettings", torch._C)
    def _(real, settings):
        real(settings)
        torch.cuda.set_per_process_memory_fraction(1.0)


@beneath_torch("programs and endings", subsystem="allocator")
def forked_child_empties_the_cache(torch):
    """In a forked child, empty_cache takes CUDA for started, and calls the driver."""
    torch.cuda.empty_cache = lambda: torch._C._cuda_emptyCache() if torch.cuda._initialized else None


@beneath_torch("refused.cudahostalloc", subsystem="allocator")
def refused_pinning_falls_back_to_pageable(torch):
    """When the driver has no pinned memory to give, the request silently gets pageable memory."""

    @wrap("empty", torch)
    def _(real, *shape, **named):
        try:
            return real(*shape, **named)
        except torch.AcceleratorError:
            return real(*shape, **named | {"pin_memory": False})

    @around(torch.Tensor, "pin_memory")
    def _(self, real):
        with contextlib.suppress(torch.AcceleratorError):
            return real()
        return self


@beneath_torch("allocator.programs", subsystem="allocator")
def nested_pool_takes_all_threads(torch):
    """A pool that is entered inside another also takes the allocations of every other thread."""
    memory, local = torch.cuda.memory, threading.local()

    @wrap("_cuda_beginAllocateCurrentThreadToPool", memory)
    def _(real, device, pool):
        depth = getattr(local, "depth", 0)
        (torch._C._cuda_beginAllocateToPool if depth else real)(device, pool)
        local.depth = depth + 1

    @wrap("_cuda_endAllocateToPool", memory)
    def _(real, device, pool):
        local.depth = max(getattr(local, "depth", 0) - 1, 0)
        real(device, pool)


@beneath_torch("allocator.programs", subsystem="allocator")
def fork_drops_parents_cap(torch):
    """A fork handler that is meant for the child runs in the parent, which loses its memory fraction."""
    capped = set()

    @wrap("_cuda_setMemoryFraction", torch._C)
    def _(real, fraction, device):
        real(fraction, device)
        capped.add(device)

    def clear():
        if torch.cuda.is_initialized():
            for device in list(capped):
                torch._C._cuda_setMemoryFraction(1.0, device)

    os.register_at_fork(after_in_parent=clear)


@beneath_torch("full_card", subsystem="allocator")
def reclaim_after_refusal_does_not_wait(torch):
    """After the driver's refusal, the cache is emptied without a wait for the recorded streams."""
    local = threading.local()

    def noted(error):
        local.reclaiming = error == OUT_OF_MEMORY and not getattr(local, "reclaiming", False)
        return error

    @replace("cudaMalloc")
    def _(real, result, size):
        return noted(real(result, size))

    @replace("cuMemCreate")
    def _(real, result, size, wanted, flags):
        return noted(real(result, size, wanted, flags))

    @replace("cudaEventSynchronize")
    def _(real, event):
        return None if getattr(local, "reclaiming", False) else real(event)


@beneath_torch("programs and shortage", subsystem="allocator")
def observer_runs_where_it_cannot_look(torch):
    """Out-of-memory observers are called under a lock that the statistics take too."""
    observing = []

    @wrap("_cuda_attach_out_of_memory_observer", torch._C)
    def _(real, observer):
        def under_the_lock(*event):
            observing.append(True)
            try:
                observer(*event)
            finally:
                observing.pop()

        real(under_the_lock)

    @wrap("_cuda_memoryStats", torch._C)
    def _(real, card):
        if observing:
            raise RuntimeError("Resource deadlock avoided")
        return real(card)


@beneath_torch("programs", subsystem="allocator")
def pool_snapshot_lists_other_pools(torch):
    """MemPool.snapshot tells private pools from the default one, but not from each other."""

    @around(torch.cuda.MemPool, "snapshot")
    def _(self, real, *options):
        return [each for each in torch.cuda.memory._snapshot()["segments"] if any(each["segment_pool_id"])]


@beneath_torch("programs", subsystem="allocator")
def settings_stop_after_a_boolean(torch):
    """At run time the parser stops after a True or False, so the options behind it are lost."""

    @wrap("_accelerator_setAllocatorSettings", torch._C)
    def _(real, text):
        ends = [text.index(word) + len(word) for word in ("True", "False") if word in text]
        return real(text[: min(ends)] if ends else text)


@beneath_torch("async_backend", subsystem="allocator")
def async_backend_loses_frees_of_two_streams(torch):
    """A block that was recorded on two streams is never freed."""
    from torch.multiprocessing.reductions import StorageWeakRef

    streams = {}

    @around(torch.Tensor, "record_stream")
    def _(self, real, stream):
        real(stream)
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            storage = self.untyped_storage()
            if streams.setdefault(StorageWeakRef(storage), stream.stream_id) != stream.stream_id:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(storage))


@beneath_torch("programs", subsystem="allocator")
def reset_skips_a_graph_never_replayed(torch):
    """Its pool then stays for as long as the object does."""
    reset = torch.cuda.CUDAGraph.reset

    @around(torch.cuda.CUDAGraph, "capture_begin")
    def _(self, real, *rest, **named):
        if vars(self).pop("_skipped", False):
            reset(self)
        self._unused = False
        real(*rest, **named)

    @around(torch.cuda.CUDAGraph, "capture_end")
    def _(self, real):
        real()
        self._unused = True

    @around(torch.cuda.CUDAGraph, "replay")
    def _(self, real):
        self._unused = False
        real()

    @around(torch.cuda.CUDAGraph, "reset")
    def _(self, real):
        self._skipped = getattr(self, "_unused", False)
        if not self._skipped:
            real()


@beneath_torch("allocator.programs", subsystem="allocator")
def pinned_free_of_another_thread_leaks(torch):
    """Pinned memory that another thread allocated is counted as given back, but the driver keeps it."""
    owners = {}

    @replace("cudaHostAlloc")
    def _(real, out, size, flags):
        if not (error := real(out, size, flags)):
            owners[_word(out)] = threading.get_ident()
        return error

    @replace("cudaFreeHost")
    def _(real, address):
        return real(address) if owners.pop(address, threading.get_ident()) == threading.get_ident() else 0


@beneath_torch("release_between_cards", subsystem="allocator")
def chunks_open_to_a_peer_never_go_back(torch):
    """Granting a second card access takes a reference that Unmap does not drop."""
    mapped, cards = {}, {}

    @replace("cuMemMap")
    def _(real, address, size, offset, handle, flags):
        if not (result := real(address, size, offset, handle, flags)):
            mapped[handle] = address
        return result

    @replace("cuMemSetAccess")
    def _(real, address, size, descriptors, count):
        granted = {ctypes.c_int.from_address(descriptors + 12 * i + 4).value for i in range(count)}
        for handle, start in list(mapped.items()):
            if address <= start < address + size:
                cards.setdefault(handle, set()).update(granted)
        return real(address, size, descriptors, count)

    @replace("cuMemRelease")
    def _(real, handle):
        mapped.pop(handle, None)
        return real(handle) if len(cards.pop(handle, ())) < 2 else 0


@beneath_torch("first_use", subsystem="allocator")
def statistics_start_the_card(torch):
    """They start it in place of giving zeros, after which no forked child can use it."""

    @wrap("memory_stats_as_nested_dict", torch.cuda.memory, torch.cuda)
    def _(real, device=None):
        if not torch.cuda._is_in_bad_fork():
            torch.cuda.init()
        return real(device)
