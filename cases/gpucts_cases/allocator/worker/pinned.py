"""What can be read of pinned memory."""

import ctypes

import torch

from gpucts_cases.allocator.worker.contents import checksum, row_count, sum_rows, words
from gpucts_reference.allocator.observation import PinnedStatistics

pinned_addresses: set[int] = set()
"""Of all large pinned blocks so far."""


def host_checksum(pinned: torch.Tensor) -> int:
    sum_rows(words(pinned), sums := torch.empty(row_count(len(pinned)), dtype=torch.int64))
    return checksum(sums)


def is_pinned(address: int) -> bool:
    """The memory is not touched, and need not be there."""
    return torch.frombuffer(ctypes.c_char.from_address(address), dtype=torch.uint8).is_pinned()


def pinned_statistics(required: bool = True) -> PinnedStatistics | None:
    """Their names differ between releases. Before the first pinned block there are none."""
    found = torch.cuda.host_memory_stats()
    if not found and not required:
        return None
    held = "reserved_bytes" if "reserved_bytes.peak" in found else "allocated_bytes"
    figures = (
        found[f"{held}.current"],
        found[f"{held}.peak"],
        found[f"{held}.allocated"],
        found[f"{held}.freed"],
    )
    return PinnedStatistics(found.get("active_bytes.current", found["allocated_bytes.current"]), figures)


def bytes_ever_pinned() -> int:
    found = pinned_statistics(required=False)
    return found.held[2] if found else 0
