"""What is mapped and what is in use according to the allocator's trace, which the snapshot must confirm."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from gpucts_reference.allocator.observation import GROWS, SHRINKS, Segment
from gpucts_reference.allocator.problems.accounts import (
    BlockOnlyInOneAccount,
    FreeNotRequested,
    MappedTwice,
    NotMapped,
    RangeOnlyInOneAccount,
    SegmentNotTiled,
    SegmentsOverlap,
    StillInUse,
)
from gpucts_reference.allocator.spans import Span, covers, merged, overlap
from gpucts_reference.problems import Problem


class Ledger:
    def __init__(self) -> None:
        self.mapped: list[Span] = []
        self.in_use: dict[int, int] = {}
        """The requested size at each address, until its free completes."""
        self.pending_frees: set[int] = set()
        """Freed, but another stream may still use them."""
        self.events: Counter[str] = Counter()
        self.peak = 0

    @property
    def reserved(self) -> int:
        return sum(end - start for start, end in self.mapped)

    def enter(self, action: str, address: int, size: int) -> Iterator[Problem]:
        span = address, address + size
        self.events[action] += 1
        if action in (*SHRINKS, "alloc"):
            if not covers(self.mapped, span):
                yield NotMapped(span=span, handed_out=action == "alloc")
            for start, length in self.in_use.items():
                if overlap(span, used := (start, start + length)):
                    yield StillInUse(span=span, used=used, handed_out=action == "alloc")
        if action in GROWS:
            if any(overlap(span, run) for run in self.mapped):
                yield MappedTwice(span=span)
            self.mapped = merged([*self.mapped, span])
            self.peak = max(self.peak, self.reserved)
        elif action in SHRINKS:
            sides = [((a, min(b, span[0])), (max(a, span[1]), b)) for a, b in self.mapped]
            self.mapped = merged(piece for pair in sides for piece in pair)
        elif action == "alloc":
            self.in_use[address] = size
        elif action == "free_requested":
            self.pending_frees.add(address)
        elif action == "free_completed":
            if address not in self.pending_frees:
                yield FreeNotRequested(span=span)
            self.pending_frees.discard(address)
            self.in_use.pop(address, None)

    def compare(self, segments: list[Segment]) -> Iterator[Problem]:
        if (runs := merged(segment.span for segment in segments)) != self.mapped:
            for span in sorted(set(runs) ^ set(self.mapped)):
                yield RangeOnlyInOneAccount(span=span, account="snapshot" if span in runs else "trace")
        yield from check_tiling(segments)
        listed = {
            (address, requested, state == "active_allocated")
            for segment in segments
            for address, _, requested, state in segment.blocks
            if state != "inactive"
        }
        traced = {(address, size, address not in self.pending_frees) for address, size in self.in_use.items()}
        for address, size, live in sorted(listed ^ traced):
            account = "snapshot" if (address, size, live) in listed else "trace"
            yield BlockOnlyInOneAccount(span=(address, address + size), account=account, live=live)


def check_tiling(segments: list[Segment]) -> Iterator[Problem]:
    """Segments lie apart, and each is filled exactly by its blocks and by its chunks."""
    for one, other in pairwise(sorted(segment.span for segment in segments)):
        if overlap(one, other):
            yield SegmentsOverlap(span=one, other=other)
    for segment in segments:
        start, end = segment.span
        starts = [address for address, _, _, _ in segment.blocks]
        ends = [address + size for address, size, _, _ in segment.blocks]
        if [start, *ends] != [*starts, end] or segment.chunks()[-1][1] != end:
            yield SegmentNotTiled(span=segment.span)
