"""Reads blocks by summing their rows on the GPU, with few waits, since all processes share the GPU."""

import torch

from gpucts_cases.allocator.worker.contents import checksum, row_count, sum_rows, words
from gpucts_cases.kits.worker.kernels import Kernels
from gpucts_reference.allocator.observation import QueuedReading
from gpucts_reference.allocator.spans import Span, overlap

BUSY_CYCLES = 8_000_000  # some milliseconds: long enough to outlast the next step's start
_being_read: list[tuple[Span, torch.cuda.Event]] = []


def has_queued_work(span: Span) -> bool:
    """Whether a checksum that is still queued will read any of this memory."""
    return any(overlap(span, block) and not done.query() for block, done in _being_read)


class RowSums:
    """Each name has its rows in the block `sums`, so that reading never asks the allocator for memory."""

    def __init__(
        self, kernels: Kernels, sums: torch.Tensor, sizes: dict[int, int], pinned_sizes: dict[int, int]
    ) -> None:
        """The tables have the largest size that each name gets."""
        self.kernels, self.first_row, rows = kernels, dict[tuple[bool, int], int](), 0
        for pinned, table in (False, sizes), (True, pinned_sizes):
            for name, size in sorted(table.items()):
                self.first_row[pinned, name], rows = rows, rows + row_count(size)
        self.sums = sums.view(torch.int64)
        self.queued: list[tuple[torch.Tensor, torch.cuda.Event, QueuedReading]] = []
        self.readings: list[QueuedReading] = []

    def queue_checksum(self, name: int, block: torch.Tensor) -> None:
        self.kernels.keep_busy(BUSY_CYCLES)
        self.kernels.reduce(sum_rows, words(block), rows := self._rows(self.sums, name, len(block)))
        self._note_queued(rows)
        _being_read.append(((block.data_ptr(), block.data_ptr() + len(block)), self.queued[-1][1]))

    def queue_copy(self, name: int, pinned: torch.Tensor, direction: str) -> None:
        """An upload takes the block's last word, and a download spoils it."""
        ends = [rows := self._rows(self.sums, name, 8, pinned=True), words(pinned)[-1:]]
        target, source = ends if direction == "upload" else reversed(ends)
        self.kernels.keep_busy(BUSY_CYCLES)
        target.copy_(source, non_blocking=True)
        self._note_queued(rows)

    def round_trip(self, name: int, pinned: torch.Tensor) -> None:
        on_gpu, word = self._rows(self.sums, name, 8, pinned=True), words(pinned)[-1:]
        on_gpu.copy_(word, non_blocking=True)
        torch.cuda.current_stream().synchronize()
        word.zero_().copy_(on_gpu, non_blocking=True)

    def note_start(self) -> None:
        for _, done, reading in self.queued:
            reading.busy_at_start = not done.query()

    def note_end(self) -> None:
        for _, done, reading in self.queued:
            reading.busy_at_end = not done.query()

    def collect(self) -> None:
        """After a wait for the GPU, adds to `readings` what the queued work has read."""
        if self.queued:
            self.kernels.synchronize()
            _being_read.clear()
        while self.queued:
            rows, _, reading = self.queued.pop(0)
            reading.checksum = checksum(rows.cpu()) if self.kernels.reads else None
            self.readings.append(reading)

    def checksums(self, blocks: dict[int, torch.Tensor]) -> dict[int, int]:
        for name, block in blocks.items():
            self.kernels.reduce(sum_rows, words(block), self._rows(self.sums, name, len(block)))
        sums = self.sums.cpu()
        return {name: checksum(self._rows(sums, name, len(block))) for name, block in blocks.items()}

    def _note_queued(self, rows: torch.Tensor) -> None:
        self.queued.append(
            (rows, torch.cuda.current_stream().record_event(), QueuedReading(None, False, False))
        )

    def _rows(self, sums: torch.Tensor, name: int, size: int, pinned: bool = False) -> torch.Tensor:
        return sums.narrow(0, self.first_row[pinned, name], row_count(size))
