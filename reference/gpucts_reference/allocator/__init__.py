"""The sizes and options of PyTorch's caching allocator, and how it rounds requests."""

from dataclasses import dataclass

MIB = 1 << 20
QUANTUM = 512
SMALL_LIMIT = MIB
SMALL_CHUNK, LARGE_CHUNK = 2 * MIB, 20 * MIB
EDGES = {
    "one quantum": QUANTUM,
    "the small pool's limit": SMALL_LIMIT,
    "a small chunk": SMALL_CHUNK,
    "a segment of its own": 10 * MIB,
    "a large chunk": LARGE_CHUNK,
    "two large chunks": 2 * LARGE_CHUNK,
}


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def rounder_sizes(size: int) -> list[int]:
    """Smaller ones, for shrinking."""
    return [other for other in (8, 2 * MIB, 20 * MIB, size // MIB * MIB) if 0 < other < size]


@dataclass(frozen=True)
class Settings:
    """The allocator's options, under their own names."""

    expandable_segments: bool
    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int | None = None
    roundup_power2_divisions: int | None = None
    garbage_collection_threshold: float | None = None
    release_lock_on_cudamalloc: bool | None = None
    pinned_use_cuda_host_register: bool | None = None
    pinned_num_register_threads: int | None = None

    def __str__(self) -> str:
        return ",".join(f"{name}:{value}" for name, value in vars(self).items() if value is not None)

    @property
    def oversize(self) -> float:
        """The bytes from which a block is not split."""
        return (self.max_split_size_mb or float("inf")) * MIB

    def rounded(self, size: int) -> int:
        divisions = self.roundup_power2_divisions or 1
        if divisions > 1 and size > QUANTUM * divisions:
            return round_up(size, (1 << size.bit_length() - 1) // divisions)
        return round_up(size, QUANTUM)

    def is_large(self, size: int) -> bool:
        return self.rounded(size) > SMALL_LIMIT

    def block_sizes(self, size: int) -> range:
        """A classic large block keeps a remainder that is too small, or not allowed, to be split off."""
        least, spare = self.rounded(size), 0
        if self.is_large(size) and not self.expandable_segments:
            whole = least >= self.oversize
            spare = (self.max_non_split_rounding_mb or 20) * MIB if whole else MIB
        return range(least, least + spare + 1, QUANTUM)

    def footprint(self, size: int) -> int:
        """The most that one request may add to the reserved memory, with either kind of segment."""
        return round_up(self.rounded(size), LARGE_CHUNK if self.is_large(size) else SMALL_CHUNK)
