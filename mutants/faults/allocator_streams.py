"""Faults in the order of queued work, in copies and between cards, for the allocator's cases to find."""

import ctypes
import itertools
import threading
from collections import deque

from hooks import beneath_torch, capturing, replace
from planting import around

HOST_TO_DEVICE = ON_HOST = 1
OUT_OF_MEMORY = 2
in_transfers = beneath_torch("transfers", subsystem="allocator")
in_reuse = beneath_torch("test_reuse", subsystem="allocator")


def _int(word):
    """The upper half of a register that holds an int is arbitrary."""
    return word & 0xFFFFFFFF


def _is_pending(event):
    status = (cuda := ctypes.CDLL(None)).real_cudaEventQuery(ctypes.c_void_p(event))
    cuda.cudaGetLastError()
    return status != 0


def _located(address):
    """The kind of memory, and its device."""
    ctypes.CDLL(None).cudaPointerGetAttributes(found := (ctypes.c_int * 32)(), ctypes.c_void_p(address))
    return found[0], found[1]


@in_transfers
def record_stream_misses_offset_views(torch):
    """The block is looked up by the tensor's address, so a view that starts inside it protects nothing."""

    @around(torch.Tensor, "record_stream")
    def _(self, real, stream):
        if not self.is_cuda or not self.storage_offset():
            real(stream)


@in_transfers
def block_remembers_one_other_stream(torch):
    """A block has room for one recorded stream, so it is reused while a second one still reads it."""

    @around(torch.Tensor, "record_stream")
    def _(self, real, stream):
        if vars(self.untyped_storage()).setdefault("_recorded", stream) == stream:
            real(stream)


@in_transfers
def small_pinned_upload_read_at_once(torch):
    """Up to 64 KiB go inline with the command, before earlier work has filled the pinned source."""

    @replace("cudaMemcpyAsync")
    def _(real, target, source, size, kind, stream):
        small = _int(kind) == HOST_TO_DEVICE and 0 < size <= 1 << 16
        if small and _located(source)[0] == ON_HOST and not capturing(stream):
            ctypes.memmove(inline := ctypes.create_string_buffer(size), source, size)
            return real(target, ctypes.addressof(inline), size, kind, stream)
        return real(target, source, size, kind, stream)


@in_transfers
def replay_stays_on_its_first_stream(torch):
    """A graph is bound to the stream of its first replay, so a later one elsewhere is out of order."""

    @around(torch.cuda.CUDAGraph, "replay")
    def _(self, real):
        with torch.cuda.stream(vars(self).setdefault("_bound", torch.cuda.current_stream())):
            real()

    @around(torch.cuda.CUDAGraph, "capture_end")
    def _(self, real):
        vars(self).pop("_bound", None)
        real()


@in_transfers
def event_misses_a_priority_stream(torch):
    """An event for a high-priority stream lands in the default queue, so a block in use there is reused."""

    @replace("cudaEventRecord")
    def _(real, event, stream):
        # The stand-in's streams begin with their device and their priority.
        device, priority = (ctypes.c_int * 2).from_address(stream) if stream > 2 else (None, 0)
        lost = priority and device == torch.cuda.current_device() and not capturing(stream)
        return real(event, 0 if lost else stream)


@beneath_torch("full_card.expandable", subsystem="allocator")
def wait_after_a_refusal_returns_at_once(torch):
    """A refused chunk cuts the thread's next stream wait short, so the retry unmaps under queued work."""
    refused = set()

    @replace("cuMemCreate")
    def _(real, handle, size, properties, flags):
        status = real(handle, size, properties, flags)
        (refused.add if status == OUT_OF_MEMORY else refused.discard)(threading.get_ident())
        return status

    @replace("cudaStreamSynchronize")
    def _(real, stream):
        if threading.get_ident() not in refused:
            return real(stream)
        refused.discard(threading.get_ident())
        return None


@in_transfers
def resize_copies_on_the_default_stream(torch):
    """A storage that grows moves its bytes on the default stream, ahead of writes on the current one."""
    resizing = set()

    def resize(self, real, *arguments, **named):
        resizing.add(threading.get_ident())
        try:
            return real(*arguments, **named)
        finally:
            resizing.discard(threading.get_ident())

    around(torch.Tensor, "resize_")(resize)
    around(torch.UntypedStorage, "resize_")(resize)

    @replace("cudaMemcpyAsync")
    def _(real, target, source, size, kind, stream):
        moved = threading.get_ident() in resizing and not capturing(stream)
        return real(target, source, size, kind, 0 if moved else stream)


@beneath_torch("peer_access.expandable", subsystem="allocator")
def peer_grant_remembered_past_an_unmap(torch):
    """A peer's access to a range is granted once only, so chunks that are mapped there again lack it."""
    granted = set()

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        device = (ctypes.c_int * 3).from_address(rights)[1]
        if count != 1 or device == _located(address)[1]:
            return real(address, size, rights, count)
        if any(peer == device and start <= address <= end - size for peer, start, end in granted):
            return None
        granted.add((device, address, address + size))
        return real(address, size, rights, count)

    @replace("cuMemAddressFree")
    def _(real, address, size):
        granted.difference_update([grant for grant in granted if address <= grant[1] < address + size])
        return real(address, size)


@beneath_torch("other_routes.classic", subsystem="allocator")
def free_from_another_card_leaks(torch):
    """cudaFree searches the current card's allocations only, and reports success for those of another."""

    @replace("cudaFree")
    def _(real, address):
        device = _located(address)[1] if address else -1
        return real(address) if device < 0 or device == torch.cuda.current_device() else None


@in_transfers
def captured_upload_keeps_its_first_bytes(torch):
    """A captured copy from pinned memory stores the bytes, not the address, so replays miss new input."""
    kept = []

    @replace("cudaMemcpyAsync")
    def _(real, target, source, size, kind, stream):
        if _int(kind) == HOST_TO_DEVICE and size and capturing(stream) and _located(source)[0] == ON_HOST:
            kept.append(ctypes.create_string_buffer(size))
            ctypes.memmove(kept[-1], source, size)
            source = ctypes.addressof(kept[-1])
        return real(target, source, size, kind, stream)


@in_reuse
def events_share_a_pending_fence(torch):
    """While a stream's last event is pending, the next one stands for the same point in its queue."""
    last, fence_of = {}, {}

    @replace("cudaEventRecord")
    def _(real, event, stream):
        earlier = last.get(stream, event)
        pending = earlier != event and not capturing(stream) and _is_pending(earlier)
        last[stream] = fence_of[event] = earlier if pending else event
        return real(event, stream)

    replace("cudaEventQuery")(lambda real, event: real(fence_of.get(event, event)))


@in_reuse
def events_run_out(torch):
    """There is a ring of 256 fences, and an event that has lost its own counts as done."""
    ring = deque(maxlen=256)

    @replace("cudaEventRecord")
    def _(real, event, stream):
        ring.append(event)
        return real(event, stream)

    replace("cudaEventQuery")(lambda real, event: real(event) if event in ring else None)


@in_reuse
def event_overtakes_a_replay(torch):
    """A query takes no account of a graph that was launched just before the event."""
    launched, early = set(), set()

    @replace("cudaGraphLaunch")
    def _(real, graph, stream):
        launched.add(stream)
        return real(graph, stream)

    @replace("cudaEventRecord")
    def _(real, event, stream):
        (early.add if stream in launched else early.discard)(event)
        launched.discard(stream)
        return real(event, stream)

    replace("cudaEventQuery")(lambda real, event: None if event in early else real(event))


@in_reuse
def busy_free_is_recycled(torch):
    """The driver does not wait for a freed segment's work, and hands it to the next request of its size."""
    sizes, spare = {}, {}

    @replace("cudaMalloc")
    def _(real, address, size):
        slot, key = ctypes.c_uint64.from_address(address), (torch.cuda.current_device(), size)
        if key in spare:
            slot.value = spare.pop(key)
            return None
        status = real(address, size)
        sizes[slot.value] = key
        return status

    @replace("cudaFree")
    def _(real, address):
        kept = address in sizes and spare.setdefault(sizes[address], address) == address
        return None if kept else real(address)


@in_reuse
def recorded_streams_told_apart_by_number_alone(torch):
    """Streams of two priorities share their numbers, so a block forgets the second of such a pair."""

    @around(torch.Tensor, "record_stream")
    def _(self, real, stream):
        recorded = vars(self.untyped_storage()).setdefault("_recorded", {})
        if recorded.setdefault((stream.device_index, stream.stream_id >> 5), stream) == stream:
            real(stream)


@beneath_torch("reuse.expandable", subsystem="allocator")
def copy_stops_at_an_older_chunk(torch):
    """A copy follows the chunks in the order of their mapping, so it ends where an older one lies above."""
    ages, clock = {}, itertools.count()

    @replace("cuMemMap")
    def _(real, address, size, offset, handle, flags):
        ages[address] = next(clock), address + size
        return real(address, size, offset, handle, flags)

    @replace("cudaMemcpyAsync")
    def _(real, target, source, size, kind, stream):
        seams = [end for age, end in ages.values() if ages.get(end, (age,))[0] < age]
        size = min([size, *(seam - start for seam in seams for start in (source, target) if start < seam)])
        return real(target, source, size, kind, stream)


@beneath_torch("(test_reuse or test_transfers)", subsystem="allocator")
def record_stream_confuses_cards(torch):
    """A stream's number is kept without its card, so a block waits for a stream of its own card."""

    @around(torch.Tensor, "record_stream")
    def _(self, real, stream):
        real(torch.cuda.Stream(stream_id=stream.stream_id, device_index=self.device.index, device_type=1))
