"""Replaces a CUDA function for torch only. The suite's own driver binding still calls the real one."""

import ctypes
import inspect
from concurrent.futures import ThreadPoolExecutor, wait

from planting import fault

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 6)
_installed = []


def beneath_torch(cases="", **more):
    """Declares a fault in a CUDA function. It could fault a real GPU, so it runs only on the stand-in."""
    return fault(device="cuda stand-in", cases=cases, **more)


def replace(name):
    """Replaces the named CUDA function with the decorated one.

    That gets the real function and then the arguments, as integers. Returning None means success.
    """

    def install(broken):
        # A replacement takes the GIL while the allocator's lock is held, and a snapshot takes them in the
        # other order. That deadlock would look like a detection, so a case's threads run one at a time.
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
