"""The allocator takes only what it needs, reuses and releases what is idle, and runs out only with cause."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from gpucts_reference.allocator import QUANTUM
from gpucts_reference.allocator.free_memory import idle_chunks, places_for, releasable
from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.model import Block
from gpucts_reference.allocator.observation import GROWS, SHRINKS, Segment
from gpucts_reference.allocator.problems.memory import (
    CaptureStateKept,
    FreeNotCollected,
    IdleMemoryKept,
    LimitExceeded,
    MemoryLeft,
    NeedlessGrowth,
    NeedlessOom,
    NeedlessRelease,
    PendingFreeKept,
)
from gpucts_reference.allocator.spans import overlap
from gpucts_reference.problems import Problem


def growth(history: History) -> Iterator[Problem]:
    effects, settings, limit = history.effects, history.settings, history.model.limit
    grown = sum(end - start for start, end in history.spans_of(GROWS))
    if not grown:
        return
    allowed = sum(
        settings.footprint(block.size)
        for block in ([effects.request] if effects.request else effects.allocated)
    )
    if effects.starts_capture:
        torchs_own = len(history.spans_of(("alloc",))) - len(effects.allocated)
        allowed += torchs_own * settings.footprint(QUANTUM)
    if grown > allowed:
        yield NeedlessGrowth(got=grown, allowed=allowed)
    # The limit is applied to the request before it is rounded up to whole chunks.
    slack = settings.large_chunk if settings.expandable_segments else 0
    if limit is not None and history.ledger.reserved > limit + slack:
        yield LimitExceeded(
            before=history.reserved_before, after=history.ledger.reserved, limit=limit, slack=slack
        )


class FreesAreCollected:
    """A request first takes back the freed blocks whose streams are done, unless a capture forbids it."""

    def __init__(self) -> None:
        self._streams_idle: set[int] = set()
        """The addresses of pending frees whose streams have since been waited for."""
        self._without_event: set[int] = set()
        """Those for which no event could be recorded at once."""

    def __call__(self, history: History) -> Iterator[Problem]:
        effects, pending = history.effects, history.ledger.pending_frees
        if history.model.capture or effects.defers_frees or history.outcome == "capture failed":
            self._without_event |= pending
        elif effects.request and effects.allocated and (overdue := self._streams_idle & pending):
            stuck = history.had_invalid_capture
            yield FreeNotCollected(place=history.place(min(overdue)), stuck_since_invalid_capture=stuck)
        self._without_event &= pending
        waited_for = pending if history.seen.queued is not None else self._streams_idle & pending
        self._streams_idle = waited_for - self._without_event


def out_of_memory(history: History) -> Iterator[Problem]:
    """It is justified only if not enough can be freed, which in a capture nothing can."""
    model, settings, request = history.model, history.settings, history.effects.request
    if history.outcome != "out of memory" or model.capture or request is None:
        return
    problem = NeedlessOom(
        size=request.size,
        could_use="released_cache",
        expandable=settings.expandable_segments,
        stuck_since_invalid_capture=history.had_invalid_capture,
    )
    idle = releasable(history.segments, model.open_pools())
    if _fits_after_releasing(history, request, idle):
        owners = [
            _owner(history, each) for each in history.segments if releasable([each], model.open_pools())
        ]
        # The plainest owner, which the fewest known defects explain.
        owner = min(owners, key=_peculiarity, default=_Owner(dropped_pool="", pool_of_invalid_capture=False))
        yield replace(problem, releasable=idle, **owner)
        return
    lenders = [pool for pool in model.pools.values() if model.pool_kinds.get(pool) == "use_on_oom"]
    for pool in request.pool, *reversed(lenders if request.pool is None else []):
        if places := [*places_for(replace(request, pool=pool), history.segments, settings)]:
            yield replace(
                problem, could_use="own_pool" if pool == request.pool else "use_on_oom_pool", free=places[-1]
            )
            return


def _fits_after_releasing(history: History, request: Block, idle: int) -> bool:
    model, footprint = history.model, history.settings.footprint(request.size)
    # If the limit may have stopped the first try, a single injected error has met the second.
    limited = model.limit is not None and history.reserved_before + footprint >= model.limit
    if history.seen.ending.injected_errors and model.injection and (model.injection == "lasting" or limited):
        return False
    # Strictly below, because the limit is set as a fraction, and may so come out a byte lower.
    return model.limit is None or history.ledger.reserved - idle + footprint < model.limit


class _Owner(TypedDict):
    dropped_pool: str
    pool_of_invalid_capture: bool


def _owner(history: History, segment: Segment) -> _Owner:
    kind = "" if segment.pool is None else "mem_pool" if segment.pool in history.mem_pools else "graph"
    return _Owner(
        dropped_pool=kind, pool_of_invalid_capture=segment.pool in history.pools_of_invalid_captures
    )


def _peculiarity(owner: _Owner) -> tuple[bool, int]:
    return owner["pool_of_invalid_capture"], ["", "mem_pool", "graph"].index(owner["dropped_pool"])


def release(history: History) -> Iterator[Problem]:
    effects, model = history.effects, history.model
    if (released := history.spans_of(SHRINKS)) and not effects.may_release:
        yield NeedlessRelease(span=released[0])
    # Outside pools, a request gives up only after it has emptied the cache.
    gave_up = history.outcome == "out of memory" and not history.pool_entered
    could_not = model.capture or history.outcome in ("refused", "capture failed")
    if (effects.empties_cache or gave_up) and not could_not:
        yield from _kept(history)


def _kept(history: History) -> Iterator[Problem]:
    model, pending, stuck = history.model, history.ledger.pending_frees, not _cache_was_emptied(history)
    since_capture, in_pool = stuck and history.had_invalid_capture, stuck and bool(model.entered_pools())
    for address in pending:
        yield PendingFreeKept(
            place=history.place(address),
            stuck_since_invalid_capture=since_capture,
            stuck_in_entered_pool=in_pool,
        )
    if history.effects.ends_program and history.capture_state:
        yield CaptureStateKept(stuck_since_invalid_capture=since_capture)
    for segment in (each for each in history.segments if each.pool not in model.open_pools()):
        # A dropped pool's memory goes by another path than the rest of the cache, once no free is pending.
        as_the_cache = segment.pool is None or any(row[0] in pending for row in segment.blocks)
        for chunk in idle_chunks(segment)[:1]:
            yield IdleMemoryKept(
                span=chunk,
                reserved=history.ledger.reserved,
                stuck_since_invalid_capture=since_capture,
                stuck_in_entered_pool=in_pool and as_the_cache,
                **_owner(history, segment),
            )


def _cache_was_emptied(history: History) -> bool:
    """Whether memory outside pools was released, apart from what two options let any request free."""
    settings, before = history.settings, history.previous.snapshot.segments if history.previous else []
    for action, start, size in history.trace:
        allowed_by_option = size >= settings.oversize or settings.garbage_collection_threshold
        if action == "segment_free" and history.effects.request and allowed_by_option:
            continue
        if action in SHRINKS and any(
            s.pool is None and overlap(s.span, (start, start + size)) for s in before
        ):
            return True
    return False


def nothing_left(history: History) -> Iterator[Problem]:
    found = history.seen.snapshot.statistics
    allocated, reserved = found["allocated_bytes.all.current"], found["reserved_bytes.all.current"]
    if history.effects.ends_program and (allocated or reserved):
        yield MemoryLeft(allocated=allocated, reserved=reserved)
