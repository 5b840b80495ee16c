"""The events of a replay, what a worker sees of it, and the checks of the allocator's accounts meanwhile."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpucts_reference.allocator.problems.replays import (
    ReplayProblem,
    WrongBlockListed,
    WrongStatisticInReplay,
)

ALLOCATE, FREE, FREE_RECORDED, EMPTY_CACHE, DROP_POOL, RESET_PEAKS, PIN, UNPIN = range(8)
OP_NAMES = ("allocate", "free", "free_recorded", "empty_cache", "drop_pool", "reset_peaks", "pin", "unpin")

Event = tuple[int, int, int, int, int]
"""The op, the block, its size, its stream and its pool. Stream 0 and pool 0 are the default ones."""
LiveBlocks = dict[int, tuple[int, int]]
"""By address, the requested size and the handle of the stream."""


@dataclass
class Round:
    """What one pass through the events has cost."""

    bytes_exchanged: int
    """Taken from the driver, or given back to it."""
    driver_calls: int | None
    new_pinned_blocks: int
    retries: int


@dataclass
class ReplayObservation:
    events_done: int = 0
    problem: ReplayProblem | None = None
    """A replay stops at the first, since touching a wrong block could fault the GPU."""
    rounds: list[Round] = field(default_factory=list)
    peak_live: int = 0
    """The most bytes that were requested and not yet freed."""
    peak_allocated: int = 0
    peak_reserved: int = 0
    limited_round: Round | None = None
    refused_requests: int = 0
    """Those that ran out of memory under the memory limit."""
    needs_over: int = 0
    """If the GPU was too small: the bytes reserved at that point, with those of the request."""
    segment_kinds: list[bool] = field(default_factory=list)


def rows_of(events: Any) -> Iterator[Event]:
    """Yields the rows of an array or a tensor, without making a million lists at once."""
    for start in range(0, len(events), 10_000):
        yield from events[start : start + 10_000].tolist()


def check_accounts(
    live: LiveBlocks, segments: list[dict[str, Any]], statistics: dict[str, int]
) -> Iterator[ReplayProblem]:
    """The snapshot must list exactly the live blocks, and the statistics must follow from the snapshot."""
    listed, allocated = {}, 0
    for segment in segments:
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                listed[block["address"]] = block["requested_size"], segment["stream"]
                allocated += block["size"]
    for address in live.keys() | listed.keys():
        if listed.get(address) != live.get(address):
            yield WrongBlockListed(address=address, got=listed.get(address), expected=live.get(address))
    in_snapshot = {
        "allocated_bytes.all.current": allocated,
        "allocation.all.current": len(listed),
        "reserved_bytes.all.current": sum(block["size"] for each in segments for block in each["blocks"]),
    }
    for name, expected in in_snapshot.items():
        if statistics[name] != expected:
            yield WrongStatisticInReplay(name=name, got=statistics[name], least=expected, most=expected)


def check_peaks(peak_live: int, statistics: dict[str, int]) -> Iterator[ReplayProblem]:
    allocated, reserved = statistics["allocated_bytes.all.peak"], statistics["reserved_bytes.all.peak"]
    if not peak_live <= allocated <= reserved:
        yield WrongStatisticInReplay(
            name="allocated_bytes.all.peak", got=allocated, least=peak_live, most=reserved
        )


def settles(rounds: list[Round]) -> bool:
    """A round that needs no driver call leaves the cache as it found it, so no later one may need any."""
    is_quiet = [not (each.bytes_exchanged or each.new_pinned_blocks) for each in rounds]
    return True in is_quiet and all(is_quiet[is_quiet.index(True) :])
