"""Loads and stores by a kernel, which meet the page tables and not the driver's own checks."""

import functools
from ctypes import c_uint64

from gpucts_cases.driver import Driver
from gpucts_cases.kits.worker.rtc import Compiler, find_compiler

_THREADS = 256
_WORD = 16
"""Each thread copies one word. Every granularity is a multiple of a block's 4096 bytes."""

COPY_KERNEL_PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry copy_words(.param .u64 target, .param .u64 source) {
  .reg .u32 block, threads, thread, word;
  .reg .u64 offset, from, to, low, high;
  mov.u32 block, %ctaid.x;
  mov.u32 threads, %ntid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 word, block, threads, thread;
  mul.wide.u32 offset, word, 16;
  ld.param.u64 from, [source];
  ld.param.u64 to, [target];
  add.u64 from, from, offset;
  add.u64 to, to, offset;
  ld.global.v2.u64 {low, high}, [from];
  st.global.v2.u64 [to], {low, high};
  ret;
}
"""

_HIP = """
struct Word { unsigned long long low, high; };
extern "C" __global__ void copy_words(Word *target, const Word *source) {
  unsigned word = blockIdx.x * blockDim.x + threadIdx.x;
  target[word] = source[word];
}
"""


@functools.cache
def compile_copy_kernel(library: str, architecture: str) -> bytes:
    """Compiles the kernel for HIP. CUDA's driver takes the PTX as it is."""
    return Compiler("rocm", str(find_compiler("rocm", library))).compile(_HIP, architecture)


class KernelCopier:
    """Reads and writes like a Driver, through a kernel and a buffer of plain memory on the driver's GPU."""

    def __init__(self, driver: Driver, image: bytes) -> None:
        self._driver, self._image = driver, image
        self._buffer = self._capacity = 0

    @functools.cached_property
    def _function(self) -> int:
        return self._driver.function(self._driver.load(self._image), "copy_words")

    def write(self, address: int, data: bytes) -> None:
        self._copy(address, self._staged(data), len(data))

    def read(self, address: int, size: int) -> bytes:
        self._copy(self._staged(bytes(size)), address, size)
        return self._driver.read(self._buffer, size)

    def _staged(self, data: bytes) -> int:
        if len(data) > self._capacity:
            if self._capacity:
                self._driver.free(self._buffer)
            self._buffer, self._capacity = self._driver.malloc(len(data)), len(data)
        self._driver.write(self._buffer, data)
        return self._buffer

    def _copy(self, target: int, source: int, size: int) -> None:
        blocks = size // (_THREADS * _WORD)
        self._driver.launch(self._function, blocks, _THREADS, [c_uint64(target), c_uint64(source)])
        self._driver.synchronize()


open_kernel = functools.cache(KernelCopier)
