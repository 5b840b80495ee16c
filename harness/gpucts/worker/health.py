"""Tests whether a device works at all: before the cases run, and again before a crash is blamed on one."""

import ctypes
from multiprocessing.connection import Connection

from gpucts.host import Call, Host, Observation

_COMPUTE_MODE, _MPS_ENABLED = 20, 133  # attributes of a CUDA device


def make_context(call: Call, host: Host) -> Observation:
    """Creates a context. Returns the driver's `status` and the GPU's `free` bytes."""
    library = ctypes.CDLL(host.library)
    free, total, context = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p()
    if host.backend == "rocm":
        status = library.hipSetDevice(host.index) or library.hipMemGetInfo(*map(ctypes.byref, (free, total)))
        return {"status": status, "free": free.value, "compute_mode": 0, "mps": 0}
    status = (
        library.cuInit(0)
        or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), host.index)
        or library.cuCtxSetCurrent(context)
        or library.cuMemGetInfo_v2(*map(ctypes.byref, (free, total)))
    )
    seen = {"status": status, "free": free.value}
    for name, attribute in ("compute_mode", _COMPUTE_MODE), ("mps", _MPS_ENABLED):
        library.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), attribute, host.index)
        seen[name] = value.value
    return seen


def _second_context(connection: Connection, host: Host) -> None:
    connection.send(make_context({}, host))


def examine(call: Call, host: Host) -> Observation:
    """Creates a context. On request, also creates a `second` one and runs a torch `kernel`."""
    seen = {"status": 0} if host.backend == "cpu" else make_context(call, host)
    if call["second"] and not seen["status"]:
        seen["second"] = host.spawn(_second_context).connection.recv()
    if call["kernel"] and not seen["status"]:
        import torch

        torch.ones(1, device=host.torch_device).cpu()
    return seen
