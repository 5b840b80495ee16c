"""Keeps a stream busy, as torch.cuda._sleep does, but ends on time whatever other processes do.

That kernel waits for its multiprocessor's clock. When any process faults an NVIDIA GPU, the clock restarts,
and the kernel spins until it has caught up: seconds or days. Ours reads the global timer.
Every operator's script embeds this file, so it does without the long binding in driver.py.
"""

import ctypes
import functools
import time
from collections.abc import Callable

import torch

_CYCLES_PER_NANOSECOND = 2
_clock_rates: dict[int, float] = {}
_BUSY_PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry linger(.param .u64 nanoseconds) {
  .reg .u64 length, start, passed;
  .reg .pred early;
  ld.param.u64 length, [nanoseconds];
  mov.u64 start, %globaltimer;
again:
  mov.u64 passed, %globaltimer;
  sub.u64 passed, passed, start;
  setp.lt.u64 early, passed, length;
  @early bra again;
  ret;
}
"""


def keep_busy(cycles: int) -> None:
    """Keeps the current stream busy for as long as these cycles take at 2 GHz.

    Where the driver cannot launch our kernel, torch's own is used.
    """
    stream, nanoseconds = torch.cuda.current_stream(), cycles // _CYCLES_PER_NANOSECOND
    if torch.version.hip or _busy_launcher(stream.device_index)(stream.cuda_stream, nanoseconds):
        if stream.device_index not in _clock_rates and not torch.cuda.is_current_stream_capturing():
            _clock_rates[stream.device_index] = _measure_clock_rate(stream)
        rate = _clock_rates.get(stream.device_index, _CYCLES_PER_NANOSECOND)
        torch.cuda._sleep(int(nanoseconds * rate))  # noqa: TID251


def _measure_clock_rate(stream: torch.cuda.Stream) -> float:
    """Cycles per nanosecond. Most GPUs count at their cores' rate, and some at 100 MHz."""

    def nanoseconds(cycles: int) -> int:
        stream.synchronize()
        started = time.perf_counter_ns()
        torch.cuda._sleep(cycles)  # noqa: TID251
        stream.synchronize()
        return time.perf_counter_ns() - started

    overhead = min(nanoseconds(0) for _ in range(3))
    for cycles in (1 << bits for bits in range(18, 28, 2)):
        if (taken := min(nanoseconds(cycles) for _ in range(3)) - overhead) > 2_000_000:
            return cycles / taken
    return _CYCLES_PER_NANOSECOND


@functools.cache
def _busy_launcher(gpu: int) -> Callable[[int, int], int]:
    """A function of the stream and the nanoseconds, which returns the driver's status."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, module, kernel = (ctypes.c_void_p() for _ in range(3))
    error = (
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
        or driver.cuCtxSetCurrent(context)
        or driver.cuModuleLoadData(ctypes.byref(module), _BUSY_PTX)
        or driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"linger")
    )

    def launch(stream: int, nanoseconds: int) -> int:
        arguments = ctypes.pointer(ctypes.pointer(ctypes.c_uint64(nanoseconds)))
        return int(
            error
            or driver.cuCtxSetCurrent(context)  # a new thread has none
            or driver.cuLaunchKernel(kernel, *[1] * 6, 0, ctypes.c_void_p(stream), arguments, None)
        )

    return launch
