"""Replaces a function of CUDA as torch sees it. The suite's own binding still reaches the real one."""

import ctypes
import inspect
from concurrent.futures import ThreadPoolExecutor, wait

from planting import fault

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 6)
_installed = []


def beneath_torch(cases="", **more):
    """Such a fault can make the GPU fault, so it is planted on the stand-in only."""
    return fault(device="cuda stand-in", cases=cases, **more)


def replace(name):
    """The decorated function gets the real one and then the arguments, as integers. None is success."""

    def install(broken):
        # A replacement needs the GIL under the allocator's lock, for which a snapshot waits with the GIL.
        # That deadlock would pass for a detection, so the threads of a case take turns.
        ThreadPoolExecutor.submit = _submit_and_wait
        libraries = ctypes.CDLL(None)
        real, count = _SIGNATURE((f"real_{name}", libraries)), len(inspect.signature(broken).parameters) - 1

        def call_real(*arguments):
            return real(*arguments, *[0] * (6 - len(arguments)))

        _installed.append(hook := _SIGNATURE(lambda *words: broken(call_real, *words[:count]) or 0))
        ctypes.c_void_p.in_dll(libraries, f"hook_{name}").value = ctypes.cast(hook, ctypes.c_void_p).value

    return install


def capturing(stream):
    ctypes.CDLL(None).cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status := ctypes.c_int()))
    return status.value != 0


def _submit_and_wait(pool, *arguments, submit=ThreadPoolExecutor.submit):
    wait([future := submit(pool, *arguments)])
    return future
