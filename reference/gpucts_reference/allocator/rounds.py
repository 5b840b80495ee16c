"""How much a process may hold after it has repeated the same steps many times."""

from dataclasses import dataclass

from gpucts_reference.allocator import LARGE_CHUNK, MIB, SMALL_CHUNK, Settings, round_up
from gpucts_reference.allocator.model import Block

WARM_UP = 2
"""Rounds in which the driver may still load code and open files."""


@dataclass(frozen=True)
class Cycle:
    """The blocks that one round allocates."""

    passing: list[Block]
    """Those that it frees again."""
    kept: list[Block]


def cycle_footprint(settings: Settings, cycle: Cycle) -> int:
    """What one round would reserve if it reused nothing."""
    return sum(settings.footprint(block.size) for block in (*cycle.passing, *cycle.kept))


def cycle_bound(settings: Settings, cycle: Cycle, rounds: int) -> int:
    """The most that may be reserved after so many rounds.

    A kept block pins its own bytes and one gap. Best fit fills any gap that the largest kept block
    fits in before it takes new memory, so no gap lasts that is larger. Blocks that come and go need
    room for one round, one more while they wait for another stream, and one for the gaps being filled.
    """
    kept = [settings.rounded(block.size) for block in cycle.kept]
    pinned = sum(
        size + max(other for other in kept if settings.is_large(other) == settings.is_large(size))
        for size in kept
    )
    return rounds * pinned + 3 * cycle_footprint(settings, cycle)


def stranded_per_round(settings: Settings, cycle: Cycle) -> int:
    """The most that one round can leave in free blocks which max_split_size_mb bars from reuse.

    Classic segments: the blocks whose segments are rounded up to that size. Expandable ones: the large
    blocks that come and go on a stream where a kept one parts them from the end of the segment.
    """
    limit = (settings.max_split_size_mb or 0) * MIB
    if not limit:
        return 0
    passing = [
        (each.stream, settings.rounded(each.size)) for each in cycle.passing if settings.is_large(each.size)
    ]
    if not settings.expandable_segments:
        return sum(
            round_up(size, SMALL_CHUNK) for _, size in passing if size < limit <= round_up(size, SMALL_CHUNK)
        )
    parted = {block.stream for block in cycle.kept if settings.is_large(block.size)}
    return sum(size for stream, size in passing if stream in parted)


def stranded(settings: Settings, cycle: Cycle, rounds: int, free: list[int]) -> int:
    """How much of these free blocks, after so many rounds, the defects of max_split_size_mb explain."""
    oversize = sum(size for size in free if size >= (settings.max_split_size_mb or 0) * MIB)
    return min(oversize, rounds * stranded_per_round(settings, cycle))


def most_chunks(size: int) -> int:
    """That a block of this size may touch, wherever it starts."""
    return -(-size // LARGE_CHUNK) + 1
