"""A forked child that tidies up."""

import ctypes
import os
import signal
import time
import warnings
from typing import Literal

import torch


def fork_and_drop(tables: list[dict[int, torch.Tensor]], orderly: bool) -> int | Literal["a hang"]:
    """Returns the exit status of a child that empties the cache, and then these tables."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the threads, which are all idle
        child = os.fork()
    if not child:
        try:
            torch.cuda.memory_allocated()
            torch.cuda.empty_cache()
        except Exception:
            os._exit(1)
        for table in tables:
            table.clear()
        ctypes.pythonapi.Py_Exit(0) if orderly else os._exit(0)
    for _ in range(3000):  # counted in polls, which a job that is suspended does not use up
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return "a hang"
