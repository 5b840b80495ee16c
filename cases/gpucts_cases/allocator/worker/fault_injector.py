"""Stands between torch's allocator and the driver: it counts what torch holds, and injects errors.

torch reaches CUDA's virtual memory calls through a table of pointers, and CUDA's runtime and all of HIP
through its library's offset table. Each slot is found by the function's address, and pointed at a callback.
"""

import ctypes
import functools
import mmap
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpucts.host import Unsupported
from gpucts_cases.kits.worker.garbage import drop_traceback

_TAKES = ("cuMemCreate", "cudaMalloc", "cuMemAddressReserve")
_GIVES_BACK = {
    "cuMemRelease": "cuMemCreate",
    "cudaFree": "cudaMalloc",
    "cuMemAddressFree": "cuMemAddressReserve",
}
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 5)  # none has more, or wider, arguments
_TABLE_WORDS = 64


def _hip_addresses_of(name: str, library: str) -> set[int]:
    hip, own = ctypes.CDLL(library), re.sub("^cu(da)?", "hip", name)
    names = [own, "hipHostMalloc"] if name == "cudaHostAlloc" else [own]
    symbols = [
        getattr(scope, each) for scope in (ctypes.CDLL(None), hip) for each in names if hasattr(scope, each)
    ]
    return {ctypes.cast(each, ctypes.c_void_p).value or 0 for each in symbols}


def _cuda_addresses_of(name: str) -> set[int]:
    driver, entry = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuGetProcAddress(name.encode(), ctypes.byref(entry), 11030, ctypes.c_uint64(0))
    symbols = [getattr(scope, name) for scope in (ctypes.CDLL(None), driver) if hasattr(scope, name)]
    return {ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (*symbols, entry)} - {0}


@functools.cache
def _data_of(library: str) -> dict[int, bytes]:
    """By address. The large mappings are code and kernels."""
    maps = Path("/proc/self/maps").read_text()
    mapped = re.findall(rf"^(\w+)-(\w+) r[-w]-p .* (/.*/lib{library}\.so)$", maps, re.MULTILINE)
    spans = [(int(start, 16), int(end, 16)) for start, end, _ in mapped[1:]]
    if table := mapped and getattr(ctypes.CDLL(mapped[0][2]), "_ZN3c104cuda9DriverAPI3getEv", None):
        table.restype = ctypes.c_uint64
        spans.append((start := table(), start + 8 * _TABLE_WORDS))
    return {start: ctypes.string_at(start, end - start) for start, end in spans if end - start < 2**24}


@functools.cache
def find_slots(name: str, backend: str, library: str) -> list[ctypes.c_uint64]:
    """There are none where this build of torch calls the function in another way."""
    if backend == "rocm":
        addresses = _hip_addresses_of(name, library)
        data = _data_of("c10_hip") | (_data_of("torch_hip") if name == "cudaHostAlloc" else {})
    else:
        addresses = _cuda_addresses_of(name)
        data = _data_of("torch_cuda" if name == "cudaHostAlloc" else "c10_cuda")
    words = [re.escape(bytes(ctypes.c_uint64(address))) for address in addresses]
    places = {start + at.start() for word in words for start in data for at in re.finditer(word, data[start])}
    return [ctypes.c_uint64.from_address(place) for place in places if not place % 8]


class FaultInjector:
    def __init__(self, functions: list[str], hip: Any = None, library: str = "") -> None:
        """It must be able to make these functions fail. On ROCm it needs a `Driver`, and the path of HIP."""
        self._hip = hip
        slots_of = functools.partial(find_slots, backend="rocm" if hip else "cuda", library=library)
        if missing := [name for name in functions if not slots_of(name)]:
            raise Unsupported(f"this build of torch does not call {missing[0]} through a pointer of its own")
        self.injected = 0
        """Errors so far."""
        self.calls: Counter[str] = Counter()
        """Of each intercepted function."""
        self._armed = False
        self.fail(None)
        self._taken: dict[tuple[str, int], int] = {}
        self._replaced: list[tuple[ctypes.c_uint64, int, object]] = []
        for name in {*functions, *_TAKES, *_GIVES_BACK}:
            for slot in slots_of(name):
                page = ctypes.c_void_p(ctypes.addressof(slot) & -mmap.PAGESIZE)
                ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
                callback = _SIGNATURE(functools.partial(self._intercept, name, _SIGNATURE(slot.value)))
                self._replaced.append((slot, slot.value, callback))
                slot.value = ctypes.cast(callback, ctypes.c_void_p).value or 0

    def fail(self, function: str | None, nth: int = 1, error: int = 0, lasting: bool = False) -> None:
        """The `nth` call of `function` from now gets `error`; if `lasting`, so do all later ones."""
        self._function, self._countdown, self._error, self._lasting = function, nth, error, lasting

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Only a step's own calls fail, since reading a block takes pinned memory too."""
        self._armed = True
        try:
            yield
        finally:
            self._armed = False

    @contextmanager
    def expecting_an_error(self) -> Iterator[None]:
        """For scripts: swallows torch's report of an injected error, unless that is an internal assert."""
        before = self.injected
        try:
            yield
        except RuntimeError as error:
            if self.injected == before or "INTERNAL ASSERT" in str(error):
                raise
            drop_traceback(error)

    def bytes_held(self) -> int:
        return sum(size for (name, _), size in self._taken.items() if name != "cuMemAddressReserve")

    def reservations_held(self) -> int:
        return sum(name == "cuMemAddressReserve" for name, _ in self._taken)

    def close(self) -> None:
        while self._replaced:
            slot, slot_value, _ = self._replaced.pop()
            slot.value = slot_value

    def _intercept(self, name: str, real: Any, *arguments: int) -> int:
        self.calls[name] += 1
        if self._armed and name == self._function:
            self._countdown -= 1
            if self._countdown == 0 or (self._countdown < 0 and self._lasting):
                self.injected += 1
                if self._hip:  # torch must clear it, or a later launch reports it
                    self._hip.set_last_error(self._error)
                return self._error
        status: int = real(*arguments)
        if name in _TAKES and not status:
            self._taken[name, ctypes.c_uint64.from_address(arguments[0]).value] = arguments[1]
        elif name in _GIVES_BACK and not status:
            self._taken.pop((_GIVES_BACK[name], arguments[0]), None)
        return status
