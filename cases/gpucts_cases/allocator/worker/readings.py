"""Reads the blocks after each step, with few waits for the card, which all processes share."""

import ctypes
from typing import Any

import torch

from gpucts_cases.allocator.worker.contents import checksum, row_count, sample, sum_rows, words
from gpucts_cases.allocator.worker.snapshots import FIGURES
from gpucts_cases.kits.worker.kernels import Kernels, Token

BUSY_CYCLES = 8_000_000  # some milliseconds: long enough to outlast the next step's start


class Reader:
    """Each name of a block has its rows in `sums`, the one block that reading takes."""

    def __init__(self, kernels: Kernels, steps: list[dict[str, Any]]) -> None:
        self._kernels = kernels
        self._queued: list[tuple[tuple[str, int], int, torch.cuda.Event]] = []
        self._busy: list[bool] = []
        rows: dict[tuple[str, int], int] = {}
        for step in (step for step in steps if "size" in step):
            kind = "block" if "block" in step else "pinned"
            rows[kind, step[kind]] = max(rows.get((kind, step[kind]), 0), row_count(step["size"]))
        self._first_row = {name: sum(rows[other] for other in rows if other < name) for name in rows}
        self.sums = torch.empty(sum(rows.values()) + 1, dtype=torch.int64, device="cuda")

    def note_busy(self) -> None:
        self._busy = [not done.query() for _, _, done in self._queued]

    def queue_sums(self, name: int, data: torch.Tensor) -> None:
        self._kernels.linger(BUSY_CYCLES)
        self._kernels.reduce(sum_rows, words(data), self._rows(self.sums, ("block", name), len(data)))
        self._queued.append((("block", name), len(data), torch.cuda.current_stream().record_event()))

    def pass_through(self, name: int, pinned: torch.Tensor) -> None:
        """The block's last word goes to the card, is wiped, and comes back."""
        on_card, word = self._rows(self.sums, ("pinned", name), 8), words(pinned)[-1:]
        on_card.copy_(word, non_blocking=True)
        torch.cuda.current_stream().synchronize()
        word.zero_().copy_(on_card, non_blocking=True)

    def queue_copy(self, name: int, pinned: torch.Tensor, direction: str) -> None:
        """An upload takes the block's last word, and a download spoils it."""
        ends = [self._rows(self.sums, ("pinned", name), 8), words(pinned)[-1:]]
        target, source = ends if direction == "upload" else reversed(ends)
        self._kernels.linger(BUSY_CYCLES)
        target.copy_(source, non_blocking=True)
        self._queued.append((("pinned", name), 8, torch.cuda.current_stream().record_event()))

    def read_queued(self) -> list[dict[str, Any]]:
        """Whether each was waiting as the latest step began, and as it ended; and what it has read."""
        found: list[dict[str, Any]] = [
            {"busy": busy, "still busy": not done.query()}
            for (_, _, done), busy in zip(self._queued, self._busy, strict=True)
        ]
        self._kernels.synchronize()
        queued, self._queued = self._queued, []
        for (name, size, _), read in (
            () if isinstance(self._kernels, Token) else zip(queued, found, strict=True)
        ):
            read["checksum"] = checksum(self._rows(self.sums, name, size).cpu())
        return found

    def read_blocks(self, blocks: dict[int, torch.Tensor], turn: int, touched: int | None) -> list[Any]:
        """All by kernel. By copy and item(), the one that the step touched, or else each in its turn."""
        for name, data in blocks.items():
            self._kernels.reduce(sum_rows, words(data), self._rows(self.sums, ("block", name), len(data)))
        sums = self.sums.cpu()
        sampled = touched if touched in blocks or not blocks else [*blocks][turn % len(blocks)]
        return [
            {"block": name, "checksum": checksum(self._rows(sums, ("block", name), len(data)))}
            | (sample(data, turn + name) if name == sampled else {})
            for name, data in blocks.items()
        ]

    def _rows(self, sums: torch.Tensor, name: tuple[str, int], size: int) -> torch.Tensor:
        return sums.narrow(0, self._first_row[name], row_count(size))


def host_checksum(pinned: torch.Tensor) -> int:
    sum_rows(words(pinned), sums := torch.empty(row_count(len(pinned)), dtype=torch.int64))
    return checksum(sums)


def is_pinned(address: int) -> bool:
    """The memory is not touched, and need not be there."""
    return torch.frombuffer(ctypes.c_char.from_address(address), dtype=torch.uint8).is_pinned()


def pinned_statistics() -> dict[str, list[int]]:
    """The bytes in use and held, and the history of the latter. The statistics have changed their names."""
    found = torch.cuda.host_memory_stats()
    held = "reserved_bytes" if "reserved_bytes.peak" in found else "allocated_bytes"
    in_use = found.get("active_bytes.current", found["allocated_bytes.current"])
    return {
        "pinned bytes": [in_use, found[f"{held}.current"]],
        "pinned history": [found[f"{held}.{figure}"] for figure in FIGURES],
    }
