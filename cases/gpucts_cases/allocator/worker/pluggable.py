"""The allocator beneath a pluggable MemPool."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpucts_cases.driver import RELAXED, Driver, DriverError

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * 4)


class PluggableAllocator:
    """A pluggable allocator over cudaMalloc, which notes each way in which torch misuses it."""

    def __init__(self, backend: str, library: str, index: int) -> None:
        self._driver = Driver(backend, library, index)
        self._live: dict[int, tuple[int, int, int]] = {}
        """By address: the size, the GPU and the stream."""
        self.errors: list[str] = []
        self._callbacks = _CALLBACK(self._allocate), _CALLBACK(self._free)
        pointers = (ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks)
        self.handle = torch._C._cuda_customAllocator(*pointers)  # type: ignore[arg-type]

    def bytes_held(self) -> int:
        return sum(size for size, _, _ in self._live.values())

    def take_errors(self) -> list[str]:
        errors, self.errors = self.errors, []
        return errors

    def _allocate(self, size: int, gpu: int, stream: int, unused: int) -> int:
        try:
            with self._despite_captures():
                address = self._driver.malloc(size)
        except DriverError:
            return 0
        self._live[address] = size, gpu % 2**32, stream
        return address

    def _free(self, address: int, size: int, gpu: int, stream: int) -> int:
        """ctypes would print an exception and go on, so whatever is wrong is noted."""
        if address not in self._live:
            self.errors.append(f"a pluggable allocator got {address:#x} back, which it has not lent")
            return 0
        try:
            with self._despite_captures():
                self._driver.free(address)
        except DriverError as error:
            self.errors.append(f"a pluggable allocator got memory back that it cannot free: {error}")
        if (told := (size, gpu % 2**32, stream)) != (lent := self._live.pop(address)):
            self.errors.append(
                f"a pluggable allocator lent size, card and stream {lent}, and got {told} back"
            )
        return 0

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
