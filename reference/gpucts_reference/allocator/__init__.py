"""The sizes and options of PyTorch's caching allocator, and how it rounds requests."""

from dataclasses import dataclass, replace

MIB = 1 << 20
QUANTUM = 512
SMALL_LIMIT = MIB
SMALL_CHUNK, LARGE_CHUNK = 2 * MIB, 20 * MIB
OWN_SEGMENT = 10 * MIB
"""A classic request of this size or more shares its segment with no other."""
EDGES = {
    "one quantum": QUANTUM,
    "the small pool's limit": SMALL_LIMIT,
    "a small chunk": SMALL_CHUNK,
    "a segment of its own": OWN_SEGMENT,
    "a large chunk": LARGE_CHUNK,
    "two large chunks": 2 * LARGE_CHUNK,
}


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def size_class(size: int) -> int:
    """Of pinned memory: the next power of two."""
    return 1 << (size - 1).bit_length()


def _intervals(option: str) -> list[tuple[float, int]]:
    pairs = (pair.split(":") for pair in option.strip("[]").split(","))
    return [(float("inf") if end == ">" else int(end) * MIB, int(count)) for end, count in pairs]


def _as_torch_reads(intervals: list[tuple[float, int]], size: int) -> int | None:
    """It takes each size in the list as the start of one octave, and the first for all below it too."""
    octave = max(MIB, 1 << size.bit_length() - 1)
    listed = {end: count for end, count in intervals if end != float("inf")}
    if listed and octave <= max(listed):
        return listed.get(max(octave, min(listed)))
    return dict(intervals).get(float("inf")) if octave > MIB else None


def rounder_sizes(size: int) -> list[int]:
    """Smaller ones, for shrinking."""
    return [other for other in (8, 2 * MIB, 20 * MIB, size // MIB * MIB) if 0 < other < size]


@dataclass(frozen=True)
class Settings:
    """The allocator's options, under their own names."""

    expandable_segments: bool
    large_segment_size_mb: int | None = None
    """First, because torch compares the next two options with it as it reads them."""
    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int | None = None
    roundup_power2_divisions: int | str | None = None
    """One number, or a list such as "[64:2,128:4,>:8]", in which each size in MiB ends its interval."""
    garbage_collection_threshold: float | None = None
    release_lock_on_cudamalloc: bool | None = None
    pinned_use_cuda_host_register: bool | None = None
    pinned_num_register_threads: int | None = None
    pinned_use_background_threads: bool | None = None
    pinned_reserve_segment_size_mb: int | None = None
    pinned_max_cached_size_mb: int | None = None
    pinned_max_round_threshold_mb: int | None = None
    pinned_free_catch_all: bool | None = None
    graph_capture_record_stream_reuse: bool | None = None
    per_process_memory_fraction: float | None = None
    throw_on_cudamalloc_oom: bool | None = None
    expandable_segments_reserve: float | str | None = None
    """A fraction of the GPU's memory, or GiB as in "8G"."""

    def __str__(self) -> str:
        return ",".join(f"{name}:{value}" for name, value in vars(self).items() if value is not None)

    @property
    def oversize(self) -> float:
        """The bytes from which a block is not split."""
        return (self.max_split_size_mb or float("inf")) * MIB

    @property
    def large_chunk(self) -> int:
        """The segment that requests of 1 to 10 MiB share, and the unit in which an expandable one grows."""
        return (self.large_segment_size_mb or LARGE_CHUNK // MIB) * MIB

    @property
    def rounding_limit(self) -> int:
        """A block that may not be split serves a request which is up to this much smaller."""
        return self.max_non_split_rounding_mb * MIB if self.max_non_split_rounding_mb else self.large_chunk

    def caches_pinned(self, size: int) -> bool:
        return size <= (self.pinned_max_cached_size_mb or float("inf")) * MIB

    def rounds_pinned(self, size: int) -> bool:
        return self.caches_pinned(size) and size <= (self.pinned_max_round_threshold_mb or float("inf")) * MIB

    def misreadings(self, size: int) -> dict[str, "Settings"]:
        """The settings that torch is known to act on instead, by the name of the mistake."""
        found = self._misread_divisions(size)
        return {name: replace(self, roundup_power2_divisions=divisions) for name, divisions in found.items()}

    def divisions_for(self, size: int) -> int | None:
        if not isinstance(option := self.roundup_power2_divisions, str):
            return option
        return next((count for end, count in _intervals(option) if size < end), None)

    def _misread_divisions(self, size: int) -> dict[str, int | None]:
        divisions = self.divisions_for(size)
        found: dict[str, int | None] = {"one_division": None} if divisions == 1 else {}
        if isinstance(option := self.roundup_power2_divisions, str):
            shifted = _as_torch_reads(_intervals(option), size)
            if shifted != divisions:
                found["next_interval"] = None if shifted == 1 else shifted
        return found

    def rounded(self, size: int) -> int:
        divisions = self.divisions_for(size)
        if divisions and size > QUANTUM * divisions:
            return round_up(size, (1 << size.bit_length() - 1) // divisions)
        return round_up(size, QUANTUM)

    def roundings(self, size: int) -> list[int]:
        """As documented, and then as torch may misread it. Only the check of a block's size reports that."""
        return [each.rounded(size) for each in (self, *self.misreadings(size).values())]

    def is_large(self, size: int) -> bool:
        return self.rounded(size) > SMALL_LIMIT

    def block_sizes(self, size: int) -> range:
        """A classic large block keeps a remainder that is too small, or not allowed, to be split off."""
        least, spare = self.rounded(size), 0
        if self.is_large(size) and not self.expandable_segments:
            spare = max(self.rounding_limit, SMALL_CHUNK) if least >= self.oversize else MIB
        return range(least, least + spare + 1, QUANTUM)

    def footprint(self, size: int) -> int:
        """The most that one request may add to the reserved memory, with either kind of segment."""
        return round_up(max(self.roundings(size)), self.large_chunk if self.is_large(size) else SMALL_CHUNK)
