"""Faults around and beneath the caching allocator. Those in its own accounts are planted by tests/cuda."""

import ctypes
import itertools
import os
import threading
from functools import partial

from hooks import beneath_torch, replace
from planting import around, fault

CHUNK = 20 << 20
OUT_OF_MEMORY = 2


def _driver(torch):
    from gpucts_cases.driver import Driver

    return Driver("cuda", "libcuda.so.1", torch.cuda.current_device())


def _on_unmap(torch, before=lambda mapped: None, after=lambda unmapped: None):
    """Calls the hooks with the addresses of the large expandable chunks around each empty_cache."""
    real = torch.cuda.empty_cache

    def chunks():
        return {
            address
            for run in torch.cuda.memory._snapshot()["segments"]
            if run["is_expandable"] and run["segment_type"] == "large"
            for address in range(run["address"], run["address"] + run["total_size"], CHUNK)
        }

    def broken():
        before(mapped := chunks())
        real()
        left = chunks()
        after([address for address in mapped - left if address - CHUNK in left])

    torch.cuda.empty_cache = broken


@fault(device="cuda", cases="expandable.plain")
def record_stream_ignored(torch):
    """A block is reused while another stream still reads it."""
    torch.Tensor.record_stream = lambda self, stream: None
    # Unmapping under that stream would fault the GPU; reuse is wrong enough.
    _on_unmap(torch, before=lambda mapped: torch.cuda.synchronize())


@fault(device="cuda", cases="expandable.plain")
def unmap_zeroes_a_neighbour(torch):
    """A live tensor turns to zeros: unmapping a chunk wipes one page of the chunk below."""

    def wipe(unmapped):
        for address in unmapped:
            _driver(torch).fill(address - CHUNK + 8192, 0, 1024)

    _on_unmap(torch, after=wipe)


@fault(device="cuda", cases="release")
def handle_never_released(torch):
    """Unmapped memory never returns to the driver."""
    _on_unmap(torch, before=lambda mapped: [_driver(torch).retain(address) for address in sorted(mapped)[:1]])


@beneath_torch("expandable.plain")
def unmap_does_nothing(torch):
    """It reports success, and the chunk stays mapped."""
    replace("cuMemUnmap")(lambda real, address, size: None)


@beneath_torch("expandable.plain")
def access_misses_the_last_chunk(torch):
    """Of a run of several chunks."""

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        return real(address, size - CHUNK * (size > CHUNK), rights, count)


@beneath_torch("expandable.plain")
def two_chunks_share_their_memory(torch):
    """A chunk gets the memory of the chunk below it."""
    handles = {}

    @replace("cuMemMap")
    def _(real, address, size, offset, handle, flags):
        handles[address] = handle
        shared = handles.get(address - size)
        if shared is None or real(address, size, offset, shared, flags):
            return real(address, size, offset, handle, flags)
        return None


@beneath_torch("expandable.plain")
def new_chunk_scrubbed_late(torch):
    """A fresh mapping drops its first writes: one page of it is zeroed after they were made."""
    fresh = []

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        fresh[:] = [address] * (size >= CHUNK)
        return real(address, size, rights, count)

    @replace("cudaDeviceSynchronize")
    def _(real):
        status = real()
        while fresh:
            _driver(torch).call("fill", fresh.pop() + 65536, 0, 1024)
        return status


@beneath_torch("classic.plain")
def event_done_too_early(torch):
    """So a block is reused while another stream still reads it."""
    replace("cudaEventQuery")(lambda real, event: None)


@beneath_torch("expandable.plain")
def stream_synchronize_returns_early(torch):
    """So a chunk is unmapped under queued work."""
    replace("cudaStreamSynchronize")(lambda real, stream: None)


@beneath_torch("classic.plain")
def item_is_stale(torch):
    """item() disagrees with cpu(): a small copy into pinned memory is dropped."""

    @replace("cudaMemcpyAsync")
    def _(real, target, source, size, kind, stream):
        ctypes.CDLL(None).cudaPointerGetAttributes(found := (ctypes.c_int * 32)(), ctypes.c_void_p(target))
        return None if size == 8 and found[0] == 1 else real(target, source, size, kind, stream)


@beneath_torch("classic.plain")
def replay_does_nothing(torch):
    """The graph is never launched."""
    replace("cudaGraphLaunch")(lambda real, graph, stream: None)


@beneath_torch("peer_access.expandable")
def peer_misses_later_growth(torch):
    """The second card is granted access to the first chunks only."""
    granted = set()

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        location = ctypes.c_int.from_address(rights + 4).value
        later = location != 0 and any(0 < address - first < 1 << 32 for first in granted)
        granted.add(address)
        return (
            None
            if later and count == 1 and torch.cuda.current_device() == 0
            else real(address, size, rights, count)
        )


@beneath_torch("release.classic")
def free_keeps_the_memory(torch):
    """Released memory never returns to the card."""
    replace("cudaFree")(lambda real, address: None)


@beneath_torch("release.expandable")
def reservation_never_freed(torch):
    """Address space leaks, and no memory."""
    replace("cuMemAddressFree")(lambda real, address, size: None)


@beneath_torch("release.expandable")
def one_fd_for_each_handle(torch):
    """As long as the handle lives."""
    fds = []

    @replace("cuMemCreate")
    def _(real, handle, size, properties, flags):
        status = real(handle, size, properties, flags)
        fds.extend([] if status else [os.open(os.devnull, os.O_RDONLY)])
        return status

    @replace("cuMemRelease")
    def _(real, handle):
        os.close(fds.pop())
        return real(handle)


@beneath_torch("release.classic")
def memory_lost_on_one_stream(torch):
    """What was allocated on the default stream returns, so every other round loses nothing."""
    kept, real_ones = set(), torch.ones

    def ones(*arguments, **options):
        block = real_ones(*arguments, **options)
        kept.update([block.data_ptr()] if block.is_cuda and torch.cuda.current_stream().cuda_stream else [])
        return block

    torch.ones = ones
    replace("cudaFree")(lambda real, address: None if address in kept else real(address))


@fault(device="cuda", cases="release.classic")
def fd_lost_in_one_round_of_twenty(torch):
    """A rare leak."""
    calls = itertools.count()
    _on_unmap(torch, before=lambda mapped: next(calls) % 20 or os.open(os.devnull, os.O_RDONLY))


@beneath_torch("other_routes")
def freed_pinned_memory_stays_locked(torch):
    """Emptying the host cache reports success, and gives no pinned memory back to the system."""
    replace("cudaFreeHost")(lambda real, address: None)


@beneath_torch("beyond_32_bits.expandable")
def access_size_has_32_bits(torch):
    """When a segment grows by 4 GiB or more at once, only the first chunks become accessible."""

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        if size >= 1 << 32:
            size = (size % 2**32 // CHUNK + 1) * CHUNK
        return real(address, size, rights, count)


@beneath_torch("other_routes.expandable")
def never_mapped_handle_leaked(torch):
    """Memory is freed by way of its mapping, so the chunks of a growth that ran out of memory are lost."""
    unmapped = set()

    @replace("cuMemCreate")
    def _(real, handle, size, properties, flags):
        status = real(handle, size, properties, flags)
        if status == 0 and size >= CHUNK:  # torch's probes for handle types are smaller
            unmapped.add(ctypes.c_uint64.from_address(handle).value)
        return status

    @replace("cuMemMap")
    def _(real, address, size, offset, handle, flags):
        unmapped.discard(handle)
        return real(address, size, offset, handle, flags)

    replace("cuMemRelease")(lambda real, handle: None if handle in unmapped else real(handle))


@beneath_torch("full_card.classic")
def out_of_memory_is_remembered(torch):
    """A size that the card once refused is refused from then on, however much has been freed since."""
    refused = {}

    @replace("cudaMalloc")
    def _(real, address, size):
        if size >= refused.get(device := torch.cuda.current_device(), 1 << 64):
            return real(address, 1 << 62)  # so that the runtime notes the error too
        status = real(address, size)
        if status == OUT_OF_MEMORY:
            refused[device] = size
        return status


@beneath_torch("peer_access.expandable")
def chunks_taken_from_the_first_card_used(torch):
    """The properties of the first large chunk are cached, so a second card's memory comes from the first."""
    cached = []

    @replace("cuMemCreate")
    def _(real, handle, size, properties, flags):
        if size < CHUNK:
            return real(handle, size, properties, flags)
        ctypes.memmove(wanted := (ctypes.c_int * 8)(), properties, 32)
        cached[:] = cached or [wanted[3]]
        wanted[3] = cached[0]
        return real(handle, size, ctypes.addressof(wanted), flags)


@beneath_torch("programs")
def raw_allocation_ignores_its_stream(torch):
    """caching_allocator_alloc takes the current stream's blocks, whichever stream it was asked for."""
    real = torch._C._cuda_cudaCachingAllocator_raw_alloc

    def broken(size, stream):
        return real(size, torch.cuda.current_stream().cuda_stream)

    torch._C._cuda_cudaCachingAllocator_raw_alloc = broken


@beneath_torch("programs")
def accumulated_reset_clears_the_peaks_too(torch):
    """Resetting the running totals also starts the peaks again from the current values."""
    real = torch._C._cuda_resetAccumulatedMemoryStats

    def broken(device):
        real(device)
        torch._C._cuda_resetPeakMemoryStats(device)

    torch._C._cuda_resetAccumulatedMemoryStats = broken


@beneath_torch("programs.classic.pinned")
def emptying_the_host_cache_resets_its_peaks(torch):
    """The peak of pinned memory starts again from what is left."""
    real = torch._C._host_emptyCache
    torch._C._host_emptyCache = lambda: (real(), torch.cuda.reset_peak_host_memory_stats())[0]


@beneath_torch("other_routes")
def pinned_quota_is_never_refunded(torch):
    """After 256 MiB in all, however much was freed, pinned requests silently get pageable memory."""
    real, spent = torch.empty, [0]

    def empty(*arguments, pin_memory=False, **options):
        made = real(*arguments, pin_memory=pin_memory and spent[0] < 256 << 20, **options)
        spent[0] += made.nbytes * pin_memory
        return made

    torch.empty = empty


@beneath_torch("release.classic")
def frees_wait_for_the_next_request(torch):
    """Nothing leaks, but an emptied cache does not reach other processes."""
    waiting = []
    replace("cudaFree")(lambda real, address: waiting.append(partial(real, address)))

    @replace("cudaMalloc")
    def _(real, address, size):
        while waiting:
            waiting.pop()()
        return real(address, size)


@beneath_torch("test_steps")
def graph_takes_no_other_graphs_pool(torch):
    """A capture that names the pool of another graph gets a new one."""
    private = set()

    @around(torch.cuda.CUDAGraph, "capture_begin")
    def _(self, real, pool=None, **options):
        real(pool=None if pool in private else pool, **options)
        vars(self)["_private"] = pool is None

    @around(torch.cuda.CUDAGraph, "pool")
    def _(self, real):
        private.update([real()] * self._private)
        return real()


@beneath_torch("classic.plain")
def replay_leaves_another_stream_current(torch):
    """So the caller's next work is out of order with what it has queued."""
    around(torch.cuda.CUDAGraph, "replay")(
        lambda self, real: (real(), torch.cuda.set_stream(torch.cuda.Stream()))
    )


@beneath_torch("release_by_another_thread.classic")
def segments_of_ended_threads_leak(torch):
    """The driver books a segment to its maker, and cannot give it back once that thread has ended."""
    makers = {}

    @replace("cudaMalloc")
    def _(real, address, size):
        status = real(address, size)
        makers[ctypes.c_uint64.from_address(address).value] = threading.current_thread()
        return status

    @replace("cudaFree")
    def _(real, address):
        return real(address) if address not in makers or makers.pop(address).is_alive() else None


@beneath_torch("programs")
def every_pool_lends_after_the_first(torch):
    """Once one pool has offered itself for shortages, each later one is lent out too."""
    offers = []

    @around(torch.cuda.MemPool, "__init__")
    def _(self, real, use_on_oom=False, **options):
        offers.append(use_on_oom)
        real(use_on_oom=any(offers), **options)


@beneath_torch("programs")
def recaptured_graph_keeps_its_pool(torch):
    """A graph that is reset and captured again takes two references to its new pool."""

    @around(torch.cuda.CUDAGraph, "capture_end")
    def _(self, real):
        real()
        if vars(self).get("_captured"):
            torch._C._cuda_beginAllocateCurrentThreadToPool(card := torch.cuda.current_device(), self.pool())
            torch._C._cuda_endAllocateToPool(card, self.pool())
        self._captured = True


@beneath_torch("another_card")
def peak_reset_reaches_every_card(torch):
    """Whichever card it names."""
    real = torch._C._cuda_resetPeakMemoryStats
    torch._C._cuda_resetPeakMemoryStats = lambda card: [*map(real, range(torch.cuda.device_count()))]


@beneath_torch("checkpoints.expandable")
def restore_forgets_the_last_owner(torch):
    """Of several blocks, the last one's storage gets no deleter, so it is never freed."""
    real = torch._C._cuda_setCheckpointPoolState
    torch._C._cuda_setCheckpointPoolState = lambda *state: real(*state[:3], state[3][:-1] or state[3])


@beneath_torch("steps")
def empty_cache_skipped_when_nothing_was_freed(torch):
    """empty_cache returns early if no block was freed since its last run, though a pool or graph has gone."""
    real, last = torch._C._cuda_emptyCache, []

    def broken():
        stats = [
            torch._C._cuda_memoryStats(index)["allocation"]["all"]
            for index in range(torch.cuda.device_count())
        ]
        if stats != last:
            real()
            last[:] = stats

    torch._C._cuda_emptyCache = broken


@beneath_torch("other_routes.expandable")
def address_space_kept_after_regrowth(torch):
    """A segment that has filled a hole again counts as in use, so its addresses are never freed."""
    reservations, unmapped, regrown = {}, set(), set()

    @replace("cuMemAddressReserve")
    def _(real, address, size, alignment, hint, flags):
        if not (status := real(address, size, alignment, hint, flags)):
            reservations[ctypes.c_uint64.from_address(address).value] = size
        return status

    @replace("cuMemUnmap")
    def _(real, address, size):
        unmapped.add(address)
        return real(address, size)

    @replace("cuMemMap")
    def _(real, address, size, offset, handle, flags):
        if address in unmapped:
            regrown.update(
                start for start, length in reservations.items() if start <= address < start + length
            )
        return real(address, size, offset, handle, flags)

    @replace("cuMemAddressFree")
    def _(real, address, size):
        reservations.pop(address, None)
        unmapped.difference_update([each for each in unmapped if address <= each < address + size])
        return 0 if address in regrown else real(address, size)
