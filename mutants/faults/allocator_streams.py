"""Faults in the order of queued work and in the copies themselves, which the allocator's cases must find."""

import ctypes

from hooks import beneath_torch, replace
from planting import around

HOST_TO_DEVICE = 1
in_transfers = beneath_torch("transfers", subsystem="allocator")


def _int(word):
    """The upper half of a register that holds an int is arbitrary."""
    return word & 0xFFFFFFFF


def _capturing(stream):
    ctypes.CDLL(None).cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status := ctypes.c_int()))
    return status.value != 0


def _pinned(address):
    ctypes.CDLL(None).cudaPointerGetAttributes(found := (ctypes.c_int * 32)(), ctypes.c_void_p(address))
    return found[0] == 1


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
        if small and _pinned(source) and not _capturing(stream):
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
