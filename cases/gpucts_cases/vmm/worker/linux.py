"""A stand-in for the driver on `cpu`: the same calls on Linux's memfd, mmap and mprotect.

It exercises the cases and the model, and says nothing about any GPU. Linux itself holds the contents and the
access rights, and keeps memory alive; only the checks of arguments are ours.
"""

import ctypes
import functools
import itertools
import mmap
import os
import threading
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from gpucts.worker.linux import memfd_create
from gpucts_cases.driver import ACCESS, MINIMUM, NOT_SUPPORTED, Driver, DriverError, Properties


def _open_libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    libc.pread.argtypes = libc.pwrite.argtypes = (
        ctypes.c_int,
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_long,
    )
    return libc


LIBC = _open_libc()
_MAP_FIXED = 0x10
EMPTY_SPACE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_NAME = "gpucts-stand-in"
_LOCK = threading.RLock()

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Allocation:
    fd: int
    size: int
    shareable: bool
    imported: bool = False
    references: int = 1
    """Handles and mappings."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise DriverError(f"the stand-in refused: {complaint}")


def _checked(result: int) -> int:
    _require(result != -1, os.strerror(ctypes.get_errno()))
    return result


def _locked(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def locked(*arguments: P.args, **named: P.kwargs) -> T:
        with _LOCK:
            return method(*arguments, **named)

    return locked


class LinuxStandIn(Driver):
    def __init__(self) -> None:
        self.backend, self.index = "cpu", 0
        self.reservations: dict[int, int] = {}
        self.allocations: dict[int, Allocation] = {}
        self.mappings: dict[int, int] = {}
        """The handle at each start address."""
        self._handles = itertools.count(1)
        # Copies pass through this file, so that Linux answers a forbidden one with EFAULT, not with a signal.
        self._bounce = memfd_create("gpucts-bounce")

    def call(self, name: str, *arguments: Any) -> None:
        raise DriverError(f"the stand-in has no {name}", NOT_SUPPORTED)

    def device_count(self) -> int:
        return 1

    def memory_info(self) -> tuple[int, int]:
        """A nominal total, less the memory that Linux says this process holds open."""
        sizes = {}
        for entry in list(os.scandir("/proc/self/fd")):
            if os.path.exists(entry) and _NAME in os.readlink(entry):
                sizes[entry.stat().st_ino] = entry.stat().st_size
        return 2**40 - sum(sizes.values()), 2**40

    @_locked
    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._bounce, data, 0)
        _require(LIBC.pread(self._bounce, address, len(data), 0) == len(data), "the range is not writable")

    @_locked
    def read(self, address: int, size: int) -> bytes:
        _require(LIBC.pwrite(self._bounce, address, size, 0) == size, "the range is not readable")
        return os.pread(self._bounce, size, 0)

    def granularity(self, option: int = MINIMUM, shareable: bool = False) -> int:
        return mmap.PAGESIZE

    @_locked
    def reserve(self, size: int, alignment: int = 0, hint: int = 0) -> int:
        _require(size and size % mmap.PAGESIZE == 0 and alignment.bit_count() < 2, "bad size or alignment")
        start = _checked(LIBC.mmap(hint, size + alignment, 0, EMPTY_SPACE, -1, 0))
        slack = -start % (alignment or 1)
        LIBC.munmap(start, slack)
        LIBC.munmap(start + slack + size, alignment - slack)
        self.reservations[start + slack] = size
        return start + slack

    @_locked
    def address_free(self, address: int, size: int) -> None:
        _require(self.reservations.get(address) == size, "not a reservation")
        _require(not self._overlapping(address, size), "the reservation has mappings")
        _checked(LIBC.munmap(address, size))
        del self.reservations[address]

    def create(self, size: int, shareable: bool = False) -> int:
        _require(size and size % mmap.PAGESIZE == 0, "bad size")
        os.ftruncate(fd := memfd_create(_NAME), size)
        return self._handle_for(Allocation(fd, size, shareable))

    @_locked
    def release(self, handle: int) -> None:
        allocation = self._allocation(handle)
        allocation.references -= 1
        if not allocation.references:
            os.close(self.allocations.pop(handle).fd)

    @_locked
    def map(self, address: int, size: int, handle: int, offset: int = 0) -> None:
        allocation = self._allocation(handle)
        _require((offset, size) == (0, allocation.size), "not the whole allocation")
        inside = (start <= address <= start + length - size for start, length in self.reservations.items())
        _require(any(inside) and not self._overlapping(address, size), "not free space in a reservation")
        _checked(LIBC.mmap(address, size, 0, mmap.MAP_SHARED | _MAP_FIXED, allocation.fd, 0))
        allocation.references += 1
        self.mappings[address] = handle

    @_locked
    def unmap(self, address: int, size: int) -> None:
        starts = self._whole_mappings(address, size)
        _checked(LIBC.mmap(address, size, 0, EMPTY_SPACE | _MAP_FIXED, -1, 0))
        for start in starts:
            LinuxStandIn.release(self, self.mappings.pop(start))

    @_locked
    def set_access(self, address: int, size: int, access: int, device: int | None = None) -> None:
        self._whole_mappings(address, size)
        _checked(LIBC.mprotect(address, size, access))  # the drivers' flags are those of mprotect

    @_locked
    def get_access(self, address: int, device: int | None = None) -> int:
        if LIBC.pwrite(self._bounce, address, 1, 0) != 1:
            _require(self._overlapping(address, 1), "not mapped")
            return ACCESS["none"]
        return ACCESS["read-write" if LIBC.pread(self._bounce, address, 1, 0) == 1 else "read"]

    def export_fd(self, handle: int) -> int:
        allocation = self._allocation(handle)
        _require(allocation.shareable and not allocation.imported, "not shareable")
        return os.dup(allocation.fd)

    def import_fd(self, fd: int, by_pointer: bool = False) -> int:
        link = f"/proc/self/fd/{fd}"
        _require(not by_pointer and os.path.exists(link) and _NAME in os.readlink(link), "not an exported fd")
        return self._handle_for(Allocation(os.dup(fd), os.fstat(fd).st_size, shareable=True, imported=True))

    @_locked
    def retain(self, address: int) -> int:
        starts = self._overlapping(address, 1)
        _require(starts, "not mapped")
        handle = self.mappings[starts[0]]
        self._allocation(handle).references += 1
        return handle

    def properties(self, handle: int) -> Properties:
        return self._wanted(self._allocation(handle).shareable)

    def _handle_for(self, allocation: Allocation) -> int:
        self.allocations[handle := next(self._handles)] = allocation
        return handle

    def _allocation(self, handle: int) -> Allocation:
        _require(handle in self.allocations, "not a live handle")
        return self.allocations[handle]

    def _overlapping(self, address: int, size: int) -> list[int]:
        """The start addresses of the mappings that overlap a range, in order."""
        starts = sorted(self.mappings)
        nearby = starts[max(bisect_left(starts, address) - 1, 0) : bisect_left(starts, address + size)]
        return [start for start in nearby if address < start + self._allocation(self.mappings[start]).size]

    def _whole_mappings(self, address: int, size: int) -> list[int]:
        starts = self._overlapping(address, size)
        sizes = [self._allocation(self.mappings[start]).size for start in starts]
        fits = starts and (starts[0], starts[-1] + sizes[-1], sum(sizes)) == (address, address + size, size)
        _require(fits, "not a run of whole mappings")
        return starts


open_stand_in = functools.cache(LinuxStandIn)
