"""What a snapshot does to the reference count of its argument."""

import ctypes
import inspect
import sys

import torch

from gpucts.host import Call, Host, Observation, Unsupported


def snapshot_a_pool(call: Call, host: Host) -> Observation:
    may_lack = tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 8)
    if may_lack and not inspect.signature(torch.cuda.memory_snapshot).parameters:
        raise Unsupported(f"torch {torch.__version__} takes no snapshot of a single pool")
    torch.cuda.init()
    number = int("1000")  # not one of the small integers, which newer Pythons do not count
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))  # one to spare
    before = sys.getrefcount(number)
    torch.cuda.memory_snapshot((0, number))
    return {"lost": before - sys.getrefcount(number)}
