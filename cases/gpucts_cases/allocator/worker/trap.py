"""Stands between torch's allocator and the driver: it counts what torch holds, and refuses calls on demand.

torch reaches CUDA's virtual memory calls through a table of pointers, and CUDA's runtime and all of HIP
through its library's offset table. Each slot is found by the function's address, and pointed at a callback.
"""

import ctypes
import functools
import mmap
import re
from pathlib import Path
from typing import Any

from gpucts.host import Host, Unsupported
from gpucts_cases.driver import Driver

REFUSABLE = (
    *("cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cudaMalloc"),
    *("cuMemAddressFree", "cuMemRelease", "cuMemUnmap", "cudaFree", "cudaHostAlloc"),
)
_MEMORY, _ADDRESS_SPACE = "the driver's memory", "reservations"
_TAKES = {"cuMemCreate": _MEMORY, "cudaMalloc": _MEMORY, "cuMemAddressReserve": _ADDRESS_SPACE}
_GIVES_BACK = {
    "cuMemRelease": "cuMemCreate",
    "cudaFree": "cudaMalloc",
    "cuMemAddressFree": "cuMemAddressReserve",
}
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 5)  # none has more, or wider, arguments
_TABLE_WORDS = 64


def _hip_addresses_of(name: str, library: str) -> set[int]:
    """Calls are named as in CUDA on either backend, so that a reproducer runs on both."""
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


class Trap:
    def __init__(self, functions: set[str], host: Host) -> None:
        """It must be able to refuse these."""
        self._driver = Driver(host.backend, str(host.library), host.index, context=False)
        slots_of = functools.partial(find_slots, backend=host.backend, library=str(host.library))
        if missing := [name for name in functions if not slots_of(name)]:
            raise Unsupported(f"this build of torch does not call {missing[0]} through a pointer of its own")
        self.refusals = 0
        self.armed = False
        """Only during a step, since looking at a block takes pinned memory too."""
        self._plan: dict[str, Any] = {}
        self._taken: dict[tuple[str, int], int] = {}
        self._replaced: list[tuple[ctypes.c_uint64, int, object]] = []
        for name in {*functions, *_TAKES, *_GIVES_BACK}:
            for slot in slots_of(name):
                page = ctypes.c_void_p(ctypes.addressof(slot) & -mmap.PAGESIZE)
                ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
                callback = _SIGNATURE(functools.partial(self._call, name, _SIGNATURE(slot.value)))
                self._replaced.append((slot, slot.value, callback))
                slot.value = ctypes.cast(callback, ctypes.c_void_p).value or 0

    def refuse(self, **plan: Any) -> None:
        """The `nth` call of `function` from now gets `error`; if `lasting`, so do all later ones."""
        self._plan = plan

    def holdings(self) -> dict[str, int]:
        held = dict.fromkeys(_TAKES.values(), 0)
        for (name, _), size in self._taken.items():
            held[_TAKES[name]] += size if _TAKES[name] == _MEMORY else 1
        return held

    def close(self) -> None:
        while self._replaced:
            slot, slot_value, _ = self._replaced.pop()
            slot.value = slot_value

    def _call(self, name: str, real: Any, *arguments: int) -> int:
        plan = self._plan
        if self.armed and name == plan.get("function"):
            plan["nth"] -= 1
            if plan["nth"] == 0 or (plan["nth"] < 0 and plan["lasting"]):
                self.refusals += 1
                if self._driver.backend == "rocm":  # torch must clear it, or a later launch reports it
                    self._driver.set_last_error(plan["error"])
                return int(plan["error"])
        status: int = real(*arguments)
        if name in _TAKES and not status:
            self._taken[name, ctypes.c_uint64.from_address(arguments[0]).value] = arguments[1]
        elif name in _GIVES_BACK and not status:
            self._taken.pop((_GIVES_BACK[name], arguments[0]), None)
        return status
