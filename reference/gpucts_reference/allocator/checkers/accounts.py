"""The trace, the snapshot and the driver agree with the steps, and with each other."""

from collections.abc import Iterator

from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.ledger import check_tiling
from gpucts_reference.allocator.observation import READ_WRITE
from gpucts_reference.allocator.problems.accounts import (
    BlockWithoutOwner,
    MemoryNotAccountedFor,
    ReservationsKept,
    SegmentNotFreed,
    WrongAccess,
    WrongSegmentsListed,
    WrongTraceEvent,
)
from gpucts_reference.allocator.problems.blocks import BlocksOverlap, FreeDeferredWithoutCause
from gpucts_reference.allocator.spans import first_overlap
from gpucts_reference.problems import Problem


def trace(history: History) -> Iterator[Problem]:
    yield from history.ledger_problems
    for missing, events in (False, history.unexplained_events), (True, history.missing_events):
        for action, address, size in events:
            expected = sum((each[0], each[2]) == (action, size) for each in history.expected_events)
            yield WrongTraceEvent(
                action=action, address=address, size=size, missing=missing, expected=expected
            )
    for block in history.effects.freed:
        if not block.recorded and block.address in history.ledger.pending_frees:
            yield FreeDeferredWithoutCause(place=history.place(block.address), size=block.size)


def snapshot(history: History) -> Iterator[Problem]:
    yield from history.ledger.compare(history.segments)
    for pool, addresses in history.seen.snapshot.listed.items():
        expected = sorted(each.address for each in history.segments if pool in (None, each.pool))
        if addresses != expected:
            yield WrongSegmentsListed(pool=pool, got=len(addresses), expected=len(expected))


def snapshot_alone(history: History) -> Iterator[Problem]:
    """The blocks in use are exactly the program's, and the first one, which holds the row sums."""
    yield from check_tiling(history.segments)
    owned = [*history.model.blocks.values()]
    if twice := first_overlap((block.address, block.size) for block in owned):
        yield BlocksOverlap(span=twice[0], other=twice[1])
    in_use = {row[0] for segment in history.segments for row in segment.blocks if row[3] != "inactive"}
    if without_owner := in_use - {block.address for block in owned} - {*history.addresses[:1]}:
        yield BlockWithoutOwner(address=min(without_owner))


def driver(history: History) -> Iterator[Problem]:
    access = dict(history.seen.snapshot.access)
    for segment in (each for each in history.segments if each.expandable):
        for start, _ in segment.chunks():
            if (flags := access.pop(start, "unknown")) != READ_WRITE:
                yield WrongAccess(place=history.place(start), mapped=True, flags=flags)
    for address, flags in access.items():
        if flags is not None:
            yield WrongAccess(place=history.place(address), mapped=False, flags=flags)
    for start, end in history.seen.snapshot.not_freed:
        yield SegmentNotFreed(place=history.place(start), size=end - start)


class Holdings:
    """torch knows of all that it has taken from the driver or from a pluggable allocator."""

    def __init__(self) -> None:
        self._unserved: set[tuple[int, int | None, bool]] = set()
        """The stream, pool and size class of each failed request. It may have reserved addresses."""

    def __call__(self, history: History) -> Iterator[Problem]:
        self._follow_requests(history)
        held, known = history.seen.holdings, {False: 0, True: 0}
        for segment in history.segments:
            known[history.model.pool_kinds.get(segment.pool) == "pluggable"] += segment.size
        for pluggable, amount in (False, held.driver_bytes), (True, held.pluggable_bytes):
            if amount is not None and amount != known[pluggable]:
                yield MemoryNotAccountedFor(pluggable=pluggable, held=amount, known=known[pluggable])
        if history.effects.ends_program and not history.segments:
            count, usable = held.reservations or 0, sum(pool is None for _, pool, _ in self._unserved)
            if count > usable:
                explained = count <= len(self._unserved)
                yield ReservationsKept(count=count, usable=usable, left_by_failed_requests=explained)

    def _follow_requests(self, history: History) -> None:
        effects = history.effects
        if effects.request and not effects.allocated:
            request = effects.request
            self._unserved.add((request.stream, request.pool, history.settings.is_large(request.size)))
        elif self._unserved:
            new = {block.address for block in effects.allocated}
            for address, _, segment in history.live_blocks():
                if address in new and segment.expandable:
                    self._unserved.discard((segment.stream, segment.pool, segment.large))
