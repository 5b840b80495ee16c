"""One ctypes binding for the CUDA driver and the HIP runtime. Standard library only.

Everything that is assumed about the vendors' headers stands in STRUCTS, CONSTANTS and FUNCTIONS,
so that a test can compare it with the real headers.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ushort, c_void_p
from typing import Any, NamedTuple

ONE_STREAM = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
"""The environment for workers that use one stream. It more than halves the time to create a context."""
THREE_STREAMS = {"CUDA_DEVICE_MAX_CONNECTIONS": "3", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}
"""This also halves that time. Kernels of three streams mostly still run concurrently, but copies do not."""


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class AllocationFlags(ctypes.Structure):
    _fields_ = (("compressionType", c_ubyte), ("gpuDirectRDMACapable", c_ubyte), ("usage", c_ushort))


class Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", AllocationFlags),  # CUDA reserves the four bytes that are padding here and on HIP
    )


class AccessDescriptor(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


STRUCTS: dict[type[ctypes.Structure], dict[str, str]] = {
    Location: {"cuda": "CUmemLocation", "rocm": "hipMemLocation"},
    Properties: {"cuda": "CUmemAllocationProp", "rocm": "hipMemAllocationProp"},
    AccessDescriptor: {"cuda": "CUmemAccessDesc", "rocm": "hipMemAccessDesc"},
}
"""Each struct's name in the vendors' headers. Its fields have the same names as there."""

NO_ACCESS, READ, READ_WRITE = 0, 1, 3
ACCESS = {"none": NO_ACCESS, "read": READ, "read-write": READ_WRITE}
PINNED = ON_DEVICE = POSIX_FD = 1
NOT_SHAREABLE, FABRIC = 0, 8
RELAXED = 2
MINIMUM, RECOMMENDED = 0, 1
INVALID_VALUE, OUT_OF_MEMORY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 1, 2, 700, 801
VIRTUAL_MEMORY_ATTRIBUTE = {"cuda": 102, "rocm": 89}
MEMORY_POOLS_ATTRIBUTE = {"cuda": 115, "rocm": 88}
COMPUTE_CAPABILITY = (75, 76)

CONSTANTS: dict[str, dict[str, int]] = {
    "cuda": {
        "CU_MEM_ACCESS_FLAGS_PROT_NONE": NO_ACCESS,
        "CU_MEM_ACCESS_FLAGS_PROT_READ": READ,
        "CU_MEM_ACCESS_FLAGS_PROT_READWRITE": READ_WRITE,
        "CU_MEM_ALLOCATION_TYPE_PINNED": PINNED,
        "CU_MEM_LOCATION_TYPE_DEVICE": ON_DEVICE,
        "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR": POSIX_FD,
        "CU_MEM_HANDLE_TYPE_NONE": NOT_SHAREABLE,
        "CU_MEM_HANDLE_TYPE_FABRIC": FABRIC,
        "CU_MEM_ALLOC_GRANULARITY_MINIMUM": MINIMUM,
        "CU_MEM_ALLOC_GRANULARITY_RECOMMENDED": RECOMMENDED,
        "CU_STREAM_CAPTURE_MODE_RELAXED": RELAXED,
        "CUDA_ERROR_INVALID_VALUE": INVALID_VALUE,
        "CUDA_ERROR_OUT_OF_MEMORY": OUT_OF_MEMORY,
        "CUDA_ERROR_ILLEGAL_ADDRESS": ILLEGAL_ADDRESS,
        "CUDA_ERROR_NOT_SUPPORTED": NOT_SUPPORTED,
        "CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": VIRTUAL_MEMORY_ATTRIBUTE["cuda"],
        "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED": MEMORY_POOLS_ATTRIBUTE["cuda"],
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": COMPUTE_CAPABILITY[0],
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": COMPUTE_CAPABILITY[1],
    },
    "rocm": {
        "hipMemAccessFlagsProtNone": NO_ACCESS,
        "hipMemAccessFlagsProtRead": READ,
        "hipMemAccessFlagsProtReadWrite": READ_WRITE,
        "hipMemAllocationTypePinned": PINNED,
        "hipMemLocationTypeDevice": ON_DEVICE,
        "hipMemHandleTypePosixFileDescriptor": POSIX_FD,
        "hipMemHandleTypeNone": NOT_SHAREABLE,
        "hipMemAllocationGranularityMinimum": MINIMUM,
        "hipMemAllocationGranularityRecommended": RECOMMENDED,
        "hipStreamCaptureModeRelaxed": RELAXED,
        "hipErrorInvalidValue": INVALID_VALUE,
        "hipErrorOutOfMemory": OUT_OF_MEMORY,
        "hipErrorIllegalAddress": ILLEGAL_ADDRESS,
        "hipErrorNotSupported": NOT_SUPPORTED,
        "hipDeviceAttributeVirtualMemoryManagementSupported": VIRTUAL_MEMORY_ATTRIBUTE["rocm"],
        "hipDeviceAttributeMemoryPoolsSupported": MEMORY_POOLS_ATTRIBUTE["rocm"],
    },
}


class Function(NamedTuple):
    """An API function that returns a status: its symbol in each library (or ""), and its argument types."""

    cuda: str
    rocm: str
    arguments: tuple[Any, ...]


def _same(name: str, *arguments: Any) -> Function:
    return Function(f"cu{name}", f"hip{name}", arguments)


def _v2(name: str, *arguments: Any) -> Function:
    """Declares a function that cuda.h redirects to a _v2 symbol. The plain symbol takes 32-bit sizes."""
    return Function(f"cu{name}_v2", f"hip{name}", arguments)


# Device addresses, handles and flags are integers on CUDA and partly pointers on HIP: 64 bits either way.
_Word = c_uint64
_Out = POINTER(_Word)

FUNCTIONS = {
    "init": _same("Init", c_uint),
    "version": Function("cuDriverGetVersion", "hipRuntimeGetVersion", (POINTER(c_int),)),
    "device_count": Function("cuDeviceGetCount", "hipGetDeviceCount", (POINTER(c_int),)),
    "attribute": _same("DeviceGetAttribute", POINTER(c_int), c_int, c_int),
    "can_access_peer": _same("DeviceCanAccessPeer", POINTER(c_int), c_int, c_int),
    "primary_context": Function("cuDevicePrimaryCtxRetain", "", (_Out, c_int)),
    "set_context": Function("cuCtxSetCurrent", "", (_Word,)),
    "set_device": Function("", "hipSetDevice", (c_int,)),
    "clear_error": Function("", "hipGetLastError", ()),
    "synchronize": Function("cuCtxSynchronize", "hipDeviceSynchronize", ()),
    "exchange_capture_mode": _same("ThreadExchangeStreamCaptureMode", POINTER(c_int)),
    "memory_info": _v2("MemGetInfo", _Out, _Out),
    "malloc": Function("cuMemAlloc_v2", "hipMalloc", (_Out, c_size_t)),
    "address_range": _v2("MemGetAddressRange", _Out, _Out, _Word),
    "free": Function("cuMemFree_v2", "hipFree", (_Word,)),
    "classic_handle": _same("IpcGetMemHandle", c_void_p, _Word),
    "write": _v2("MemcpyHtoD", _Word, c_void_p, c_size_t),
    "read": _v2("MemcpyDtoH", c_void_p, _Word, c_size_t),
    "host_malloc": Function("cuMemAllocHost_v2", "", (_Out, c_size_t)),
    "write_later": _v2("MemcpyHtoDAsync", _Word, c_void_p, c_size_t, _Word),
    "read_later": Function("cuMemcpyDtoHAsync_v2", "", (c_void_p, _Word, c_size_t, _Word)),
    "fill": _v2("MemsetD32", _Word, c_uint, c_size_t),
    "load": _same("ModuleLoadData", _Out, c_void_p),
    "function": _same("ModuleGetFunction", _Out, _Word, c_char_p),
    "launch": Function(
        "cuLaunchKernel", "hipModuleLaunchKernel", (_Word, *[c_uint] * 7, _Word, c_void_p, c_void_p)
    ),
    "granularity": _same("MemGetAllocationGranularity", _Out, POINTER(Properties), c_int),
    "reserve": _same("MemAddressReserve", _Out, c_size_t, c_size_t, _Word, _Word),
    "address_free": _same("MemAddressFree", _Word, c_size_t),
    "create": _same("MemCreate", _Out, c_size_t, POINTER(Properties), _Word),
    "release": _same("MemRelease", _Word),
    "map": _same("MemMap", _Word, c_size_t, c_size_t, _Word, _Word),
    "unmap": _same("MemUnmap", _Word, c_size_t),
    "set_access": _same("MemSetAccess", _Word, c_size_t, POINTER(AccessDescriptor), c_size_t),
    "get_access": _same("MemGetAccess", _Out, POINTER(Location), _Word),
    "export": _same("MemExportToShareableHandle", POINTER(c_int), _Word, c_int, _Word),
    "import": _same("MemImportFromShareableHandle", _Out, c_void_p, c_int),
    "retain": _same("MemRetainAllocationHandle", _Out, _Word),
    "properties": _same("MemGetAllocationPropertiesFromHandle", POINTER(Properties), _Word),
}

_PINNED_BYTES = 2**16


class DriverError(RuntimeError):
    """A driver function returned a status other than success."""

    def __init__(self, message: str, status: int = INVALID_VALUE) -> None:
        super().__init__(message)
        self.status = status


class Driver:
    """Accesses GPU number `index` through the shared library at `library`. GPUs are numbered as in torch."""

    def __init__(self, backend: str, library: str, index: int = 0, context: bool = True) -> None:
        """Pass `context=False` if you only query attributes, because creating a context is slow."""
        self.backend, self.index = backend, index
        self._library = ctypes.CDLL(library)
        self.call("init", 0)
        if context:
            self.make_current()

    def make_current(self) -> None:
        """Direct this thread's copies and launches to our GPU, in the context that torch uses too."""
        if self.backend == "rocm":
            self.call("set_device", self.index)
        else:
            self.call("set_context", self._result("primary_context", self.index))

    def call(self, name: str, *arguments: Any) -> None:
        """Call an entry of FUNCTIONS, and raise DriverError unless it succeeds."""
        if status := self._status(name, *arguments):
            if self.backend == "rocm":
                self._status("clear_error")  # else torch's next launch check would report our error
            symbol = getattr(FUNCTIONS[name], self.backend)
            raise DriverError(f"{symbol} returned {status} ({self._error_name(status)})", status)

    def _status(self, name: str, *arguments: Any) -> int:
        function = getattr(self._library, getattr(FUNCTIONS[name], self.backend))
        function.argtypes = FUNCTIONS[name].arguments
        return int(function(*arguments))

    def _result(self, name: str, *arguments: Any) -> int:
        """Calls a function, and returns what it stored through its first argument."""
        result = FUNCTIONS[name].arguments[0]._type_()
        self.call(name, byref(result), *arguments)
        return int(result.value)

    def _error_name(self, status: int) -> str:
        if self.backend == "rocm":
            self._library.hipGetErrorName.restype = c_char_p
            name = c_char_p(self._library.hipGetErrorName(status))
        else:
            self._library.cuGetErrorName(status, byref(name := c_char_p()))
        return (name.value or b"no name").decode()

    def set_last_error(self, status: int) -> None:
        """Sets HIP's last error. HIP has no setter, so this makes a call fail that is legal in a capture."""
        size = 2**50 if status == OUT_OF_MEMORY else 0
        self._status("create", _Word(), size, self._wanted(shareable=False), 0)

    # The library and the GPU

    def version(self) -> tuple[int, int]:
        """Major and minor version of the CUDA driver's API or of the HIP runtime."""
        number = self._result("version")
        if self.backend == "rocm":
            return number // 10**7, number // 10**5 % 100
        return number // 1000, number // 10 % 100

    def device_count(self) -> int:
        return self._result("device_count")

    def attribute(self, number: int) -> int:
        return self._result("attribute", number, self.index)

    def can_be_accessed_by(self, other: int) -> bool:
        return bool(self._result("can_access_peer", other, self.index))

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes of the whole GPU, other processes included."""
        free, total = _Word(), _Word()
        self.call("memory_info", byref(free), byref(total))
        return free.value, total.value

    # Plain memory, copies and kernels

    def malloc(self, size: int) -> int:
        return self._result("malloc", size)

    def free(self, address: int) -> None:
        self.call("free", address)

    def synchronize(self) -> None:
        self.call("synchronize")

    def write(self, address: int, data: bytes) -> None:
        self.call("write", address, data, len(data))
        self.synchronize()  # the copy may return once the data is staged

    def read(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.call("read", buffer, address, size)
        return buffer.raw

    def read_each(self, addresses: Sequence[int], size: int) -> list[bytes]:
        """Reads `size` bytes at each address.

        On CUDA, small reads share one wait, which is slow on a busy GPU.
        """
        if self.backend != "cuda" or not 0 < len(addresses) * size <= _PINNED_BYTES:
            return [self.read(address, size) for address in addresses]
        for number, address in enumerate(addresses):
            self.call("read_later", self._pinned + number * size, address, size, 0)
        self.synchronize()
        return [ctypes.string_at(self._pinned + number * size, size) for number in range(len(addresses))]

    @functools.cached_property
    def _pinned(self) -> int:
        return self._result("host_malloc", _PINNED_BYTES)

    def fill(self, address: int, word: int, count: int) -> None:
        """Set `count` 32-bit words."""
        self.call("fill", address, word, count)
        self.synchronize()

    def load(self, image: bytes) -> int:
        """Loads a module from PTX text, a cubin or an AMD code object."""
        return self._result("load", image)

    def function(self, module: int, name: str) -> int:
        return self._result("function", module, name.encode())

    def launch(
        self, function: int, blocks: int, threads: int, arguments: Sequence[Any], stream: int = 0
    ) -> None:
        """Queue a kernel without waiting for it. `arguments` are ctypes values, such as c_uint64(address)."""
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("launch", function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)

    # The thirteen virtual memory calls

    def _location(self, device: int | None = None) -> Location:
        return Location(ON_DEVICE, self.index if device is None else device)

    def _wanted(self, shareable: bool) -> Properties:
        return Properties(PINNED, POSIX_FD if shareable else NOT_SHAREABLE, self._location())

    def granularity(self, option: int = MINIMUM, shareable: bool = False) -> int:
        return self._result("granularity", self._wanted(shareable), option)

    def reserve(self, size: int, alignment: int = 0, hint: int = 0) -> int:
        return self._result("reserve", size, alignment, hint, 0)

    def address_free(self, address: int, size: int) -> None:
        self.call("address_free", address, size)

    def create(self, size: int, shareable: bool = False) -> int:
        return self._result("create", size, self._wanted(shareable), 0)

    def release(self, handle: int) -> None:
        self.call("release", handle)

    def map(self, address: int, size: int, handle: int, offset: int = 0) -> None:
        self.call("map", address, size, offset, handle, 0)

    def unmap(self, address: int, size: int) -> None:
        self.call("unmap", address, size)

    def set_access(self, address: int, size: int, access: int, device: int | None = None) -> None:
        self.call("set_access", address, size, AccessDescriptor(self._location(device), access), 1)

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        """Returns the start and size of the allocation that contains `address`, or None."""
        try:
            self.call("address_range", start := _Word(), size := _Word(), address)
        except DriverError:
            return None
        return start.value, size.value

    def get_access(self, address: int, device: int | None = None) -> int:
        return self._result("get_access", self._location(device), address)

    def export_fd(self, handle: int) -> int:
        return self._result("export", handle, POSIX_FD, 0)

    def has_fabric_handles(self) -> bool:
        """Tries to export a fabric handle, because some GPUs create such memory but cannot export it."""
        try:
            handle = self._result(
                "create", self.granularity(), Properties(PINNED, FABRIC, self._location()), 0
            )
        except DriverError:
            return False
        refused = self._status("export", (c_int * 16)(), handle, FABRIC, 0)
        self.release(handle)
        return not refused

    def import_fd(self, fd: int, by_pointer: bool = False) -> int:
        """CUDA, and HIP from 7.1, take the fd's value. Older HIP takes a pointer, and crashes on a value."""
        return self._result("import", byref(c_int(fd)) if by_pointer else fd, POSIX_FD)

    def retain(self, address: int) -> int:
        return self._result("retain", address)

    def properties(self, handle: int) -> Properties:
        self.call("properties", found := Properties(), handle)
        return found
