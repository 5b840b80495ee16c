"""Another library's side of DLPack."""

import ctypes
from contextlib import suppress
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

import torch

from gpucts_cases.driver import Driver

_DELETER = ctypes.CFUNCTYPE(None, c_void_p)


class ManagedTensor(ctypes.Structure):
    """DLManagedTensor of dlpack.h, with its nested structures flattened."""

    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("type_code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", ctypes.POINTER(c_int64)), ("strides", c_void_p), ("byte_offset", c_uint64)),
        *(("context", c_void_p), ("deleter", _DELETER)),
    )


def _own_device_type() -> int:
    """kDLCUDA or kDLROCM, as this build exports it."""
    capsule = torch._C._to_dlpack(torch.empty(0, device="cuda"))
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    exported = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return int(ManagedTensor.from_address(exported).device_type)


def import_and_drop(driver: Driver, words: int) -> list[int]:
    """How often the deleter has run: while a view of the import lives, and after that has gone too."""
    calls: list[object] = []
    address, shape, deleter = driver.malloc(8 * words), c_int64(words), _DELETER(calls.append)
    device = _own_device_type(), driver.index
    managed = ManagedTensor(address, *device, 1, 0, 64, 1, ctypes.pointer(shape), None, 0, None, deleter)
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(managed), b"dltensor", None)
    view = torch.utils.dlpack.from_dlpack(capsule)[1:]
    counts = [len(calls)]
    del view, capsule
    driver.free(address)
    return [*counts, len(calls)]


def refuse_export(block: torch.Tensor) -> None:
    """torch refuses a stream that is no number."""
    with suppress(TypeError):
        block.__dlpack__(stream="none")
