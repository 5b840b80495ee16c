"""The allocator beneath a pluggable MemPool."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpucts_cases.allocator.worker.blocks import streams_of
from gpucts_cases.allocator.worker.captures import is_capturing
from gpucts_cases.allocator.worker.row_sums import has_queued_work
from gpucts_cases.driver import READ_WRITE, RELAXED, Driver, DriverError

CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * 4)


def torch_allocator(allocate: Any, free: Any) -> Any:
    """What MemPool takes, from two CALLBACKs."""
    pointers = (ctypes.cast(each, ctypes.c_void_p).value for each in (allocate, free))
    return torch._C._cuda_customAllocator(*pointers)  # type: ignore[arg-type]


class PluggableAllocator:
    """Allocates by cudaMalloc or by the virtual memory calls, and notes any misuse by torch."""

    def __init__(self, backend: str, library: str, index: int) -> None:
        self._driver = Driver(backend, library, index)
        self._live: dict[int, tuple[int, int, int]] = {}
        """By address: the size, the GPU and the stream."""
        self._virtual: dict[int, int] = {}
        """The size at each address that came from the virtual memory calls."""
        self.errors: list[str] = []
        self.frees_under_work = 0
        self._free_callback = CALLBACK(self._free)
        self._callbacks = [CALLBACK(functools.partial(self._allocate, virtual)) for virtual in (False, True)]
        self._kept: dict[bool, Any] = {}

    def for_a_pool(self, virtual: bool = False, kept: bool = True) -> Any:
        """torch's object for this allocator. Unless it is `kept`, only the pool refers to it."""
        new = torch_allocator(self._callbacks[virtual], self._free_callback)
        return self._kept.setdefault(virtual, new) if kept else new

    def sleep_and_wake(self) -> None:
        """Moves the virtual allocations to the host, and then into new memory at the same addresses."""
        saved = {address: self._driver.read(address, size) for address, size in self._virtual.items()}
        for address, size in self._virtual.items():
            self._driver.unmap(address, size)
        for address, size in self._virtual.items():
            self._map(address, size)
            self._driver.write(address, saved[address])

    def bytes_held(self) -> int:
        return sum(size for size, _, _ in self._live.values())

    def take_errors(self) -> list[str]:
        errors, self.errors = self.errors, []
        return errors

    def take_frees_under_work(self) -> int:
        count, self.frees_under_work = self.frees_under_work, 0
        return count

    def _allocate(self, virtual: bool, size: int, gpu: int, stream: int, unused: int) -> int:
        try:
            with self._despite_captures():
                address = self._reserve_and_map(size) if virtual else self._driver.malloc(size)
        except DriverError:
            return 0
        self._live[address] = size, gpu % 2**32, stream
        return address

    def _reserve_and_map(self, size: int) -> int:
        address = self._driver.reserve(size)
        try:
            self._map(address, size)
        except DriverError:
            self._driver.address_free(address, size)
            raise
        self._virtual[address] = size
        return address

    def _map(self, address: int, size: int) -> None:
        handle = self._driver.create(size)
        self._driver.map(address, size, handle)
        self._driver.release(handle)
        self._driver.set_access(address, size, READ_WRITE)

    def _free(self, address: int, size: int, gpu: int, stream: int) -> int:
        """ctypes would print an exception and go on, so whatever is wrong is noted."""
        if (lent := self._live.pop(address, None)) is None:
            self.errors.append(f"a pluggable allocator got {address:#x} back, which it has not allocated")
            return 0
        try:
            with self._despite_captures():
                self.frees_under_work += has_queued_work((address, address + lent[0]))
                self._release(address)
        except DriverError as error:
            self.errors.append(f"a pluggable allocator got memory back that it cannot free: {error}")
        if (told := (size, gpu % 2**32, stream)) != lent:
            self.errors.append(
                f"a pluggable allocator gave out size, GPU and stream {lent}, and got {told} back"
            )
        return 0

    def _release(self, address: int) -> None:
        if address not in self._virtual:
            self._driver.free(address)
            return
        for stream in streams_of(self._driver.index):  # unlike cudaFree, an unmap waits for nothing
            if not is_capturing(stream):
                stream.synchronize()
        self._driver.unmap(address, self._virtual[address])
        self._driver.address_free(address, self._virtual.pop(address))

    @contextmanager
    def _despite_captures(self) -> Iterator[None]:
        """The driver would refuse beside another thread's global capture, which torch calls out of memory."""
        self._driver.call("exchange_capture_mode", mode := ctypes.c_int(RELAXED))
        try:
            yield
        finally:
            self._driver.call("exchange_capture_mode", mode)


pluggable_allocator_of = functools.cache(PluggableAllocator)
"""It must outlive whatever it has allocated."""
