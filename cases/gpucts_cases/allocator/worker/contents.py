"""Worker side: write a block's pattern and read it back, without asking the allocator for memory.

Word i of a block with pattern p holds p·2³² + i, so a wrong word says where it came from.
"""

import torch

from gpucts_cases.kits.worker.kernels import Kernels
from gpucts_reference.allocator.observation import BlockSample

ROW = 1024  # words; so short a sum needs no workspace on the device


def words(block: torch.Tensor) -> torch.Tensor:
    return block[: len(block) // 8 * 8].view(torch.int64)


def write(kernels: Kernels, block: torch.Tensor, pattern: int) -> None:
    if count := len(block) // 8:
        kernels.count(words(block), pattern << 32)
    if len(block) % 8:
        block[8 * count :].fill_(pattern % 255 + 1)


def row_count(size: int) -> int:
    return -(-(size // 8) // ROW)


def sum_rows(source: torch.Tensor, sums: torch.Tensor) -> None:
    whole, rest = divmod(len(source), ROW)
    if whole:
        torch.sum(source[: whole * ROW].view(whole, ROW), 1, out=sums[:whole])
    if rest:
        torch.sum(source[whole * ROW :].view(1, rest), 1, out=sums[whole : whole + 1])


def checksum(sums: torch.Tensor) -> int:
    """Row sums on the host, weighted by position so that rows which changed places show."""
    return int(torch.dot(sums, torch.arange(1, len(sums) + 1))) % 2**64


def sample(block: torch.Tensor, index: int) -> BlockSample:
    """The block's last bytes, and its word `index` if it has any."""
    end = block[-8:].cpu().tolist()
    if len(block) < 8:
        return BlockSample(end, index, None, None)
    word = words(block)[index]
    return BlockSample(end, index, int(word.cpu()), int(word.item()))


def stretches(block: torch.Tensor) -> list[list[int]]:
    """Copy the whole block: the first few [word - index, length] over which that difference is constant."""
    copy = words(block).cpu()
    values, lengths = torch.unique_consecutive(copy - torch.arange(len(copy)), return_counts=True)
    return torch.stack([values, lengths], 1)[:4].tolist()
