"""What a snapshot shows that the allocator could reuse, or give back."""

from collections.abc import Collection, Iterator

from gpucts_reference.allocator import Settings
from gpucts_reference.allocator.model import Block
from gpucts_reference.allocator.observation import Segment
from gpucts_reference.allocator.spans import Span, merged, overlap


def _spans(segment: Segment, *states: str) -> list[Span]:
    return merged((start, start + size) for start, size, _, state in segment.blocks if state in states)


def idle_chunks(segment: Segment) -> list[Span]:
    """Those that hold no live block. One that only awaits its streams is free after a wait."""
    live = _spans(segment, "active_allocated")
    return [chunk for chunk in segment.chunks() if not any(overlap(chunk, each) for each in live)]


def releasable(segments: list[Segment], open_pools: Collection[int]) -> int:
    closed = (segment for segment in segments if segment.pool not in open_pools)
    return sum(end - start for segment in closed for start, end in idle_chunks(segment))


def places_for(request: Block, segments: list[Segment], settings: Settings) -> Iterator[Span]:
    """Free stretches that would serve the request under any policy, once their streams are done."""
    wanted = request.stream, request.pool, settings.is_large(request.size), settings.expandable_segments
    for segment in segments:
        if (segment.stream, segment.pool, segment.large, segment.expandable) == wanted:
            free = _spans(segment, "inactive", "active_pending_free", "active_awaiting_free")
            yield from (
                span
                for span in free
                if max(settings.roundings(request.size)) <= span[1] - span[0] < settings.oversize
            )
