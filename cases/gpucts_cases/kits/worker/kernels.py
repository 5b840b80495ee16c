"""The few kernels that write and read int64 words, and copies to take their place where no kernel runs."""

import ctypes
from collections.abc import Callable

import torch

from gpucts.host import Host
from gpucts_cases.kits.worker.slow_work import keep_busy

Reduction = Callable[[torch.Tensor, torch.Tensor], None]
"""Reads its first tensor, and writes its second."""


class Kernels:
    """All work goes to the current stream, and takes no memory from the allocator."""

    reads = True

    def count(self, target: torch.Tensor, first: int) -> None:
        torch.arange(first, first + len(target), out=target)

    def add(self, target: torch.Tensor, amount: int, after_cycles: int) -> None:
        if after_cycles:
            keep_busy(after_cycles)
        target.add_(amount)

    def keep_busy(self, cycles: int) -> None:
        keep_busy(cycles)

    def readable(self, source: torch.Tensor) -> torch.Tensor:
        """Returns these words in memory that operators can read. It is valid until the next call."""
        return source

    def reduce(self, reduction: Reduction, source: torch.Tensor, result: torch.Tensor) -> None:
        reduction(source, result)

    def synchronize(self) -> None:
        torch.cuda.synchronize()


class OneWordKernels(Kernels):
    """For rounds in which only the memory counts: one word is written, none is read, and work is short."""

    reads = False

    def count(self, target: torch.Tensor, first: int) -> None:
        target[:1].fill_(first)

    def add(self, target: torch.Tensor, amount: int, after_cycles: int) -> None:
        self.count(target, amount)

    def keep_busy(self, cycles: int) -> None:
        keep_busy(cycles // 16)

    def reduce(self, reduction: Reduction, source: torch.Tensor, result: torch.Tensor) -> None:
        pass


class Copies(Kernels):
    """The host computes, and each access to the GPU is a copy at the kernel's place in the stream."""

    def __init__(self, library: str) -> None:
        torch.set_num_threads(1)
        name = "hipMemcpyHtoDAsync" if torch.version.hip else "cuMemcpyHtoDAsync_v2"
        self._copy = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)((name, ctypes.CDLL(library)))
        self._buffer = torch.empty(0, dtype=torch.int64)
        self._version_of = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)(
            ("gpucts_stand_in_edition", ctypes.CDLL(None))
        )
        self._reduced: dict[tuple[int, int, int], torch.Tensor] = {}
        self._captured: list[torch.Tensor] = []
        self._queued: list[tuple[Reduction, torch.Tensor, torch.Tensor]] = []

    def count(self, target: torch.Tensor, first: int) -> None:
        if torch.cuda.is_current_stream_capturing():  # a graph reads its source at each replay
            self._captured.append(words := torch.arange(first, first + len(target)))
        else:
            words = torch.arange(first, first + len(target), out=self._scratch(len(target)))
        self._write(target, words)

    def add(self, target: torch.Tensor, amount: int, after_cycles: int) -> None:
        self.readable(target).add_(amount)
        if after_cycles:
            keep_busy(after_cycles)
        self._write(target, self._scratch(len(_spanned(target))))

    def readable(self, source: torch.Tensor) -> torch.Tensor:
        span = _spanned(source)
        return self._scratch(len(span)).copy_(span)[:: source.stride(0)]

    def reduce(self, reduction: Reduction, source: torch.Tensor, result: torch.Tensor) -> None:
        """Results are cached by the stand-in's version of the memory, since a step changes few blocks."""
        if not torch.cuda.current_stream().query():
            pinned = torch.empty(len(source), dtype=torch.int64, pin_memory=True)
            self._queued.append((reduction, pinned.copy_(source, non_blocking=True), result))
            return
        key = source.data_ptr(), source.nbytes, self._version_of(source.data_ptr(), source.nbytes)
        if key not in self._reduced:
            self._reduced[key] = _on_host(reduction, self.readable(source), result)
        result.copy_(self._reduced[key])

    def synchronize(self) -> None:
        torch.cuda.synchronize()
        while self._queued:
            reduction, words, result = self._queued.pop(0)
            result.copy_(_on_host(reduction, words, result))

    def _scratch(self, length: int) -> torch.Tensor:
        if length > len(self._buffer):
            self._buffer = torch.empty(length, dtype=torch.int64)
        return self._buffer[:length]

    def _write(self, target: torch.Tensor, words: torch.Tensor) -> None:
        """Through the driver, because torch refuses to capture a copy from pageable memory."""
        stream = torch.cuda.current_stream().cuda_stream
        if status := self._copy(target.data_ptr(), words.data_ptr(), 8 * len(words), stream):
            raise RuntimeError(f"the copy that stands in for a kernel returned {status}")


def _on_host(reduction: Reduction, words: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    reduction(words, result := torch.empty_like(like, device="cpu"))
    return result


def _spanned(view: torch.Tensor) -> torch.Tensor:
    """From its first word to its last, without gaps: a copy that skips words would take a kernel."""
    return view.as_strided([max(0, (len(view) - 1) * view.stride(0) + 1)], [1])


def kernels_of(host: Host) -> Kernels:
    if "kernels" not in host.cannot:
        return Kernels()
    return Copies(str(host.library))
