"""The allocator's trace, snapshot and statistics must agree with each other, and with the driver."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from gpucts_reference.allocator import LARGE_CHUNK, SMALL_CHUNK

READ_WRITE = 3
GROWS, SHRINKS = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")

Segment = dict[str, Any]
Span = tuple[int, int]


class Problem(NamedTuple):
    """Where one value shows it, whatever the addresses, `at` leads to that `got` and `test` is true."""

    kind: str
    text: str
    at: tuple[str | int, ...] = ()
    test: str | None = None


class Findings:
    """What an audit of a sequence found."""

    def __init__(self) -> None:
        self.problems: list[tuple[int, Problem]] = []
        """Each with the number of the step after which it showed. The opening is 0, the closing last."""
        self.regimes: Counter[str] = Counter()
        self.judged = 0
        self.tainted = False
        """A defect may have a hand in every step, also in those that show nothing wrong."""
        self.facts: dict[int, dict[str, Any]] = {}
        """By the number of a step, what the regions of known defects can ask of it."""


def overlap(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def merged(spans: Iterable[Span]) -> list[Span]:
    runs: list[Span] = []
    for start, end in sorted(spans):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        elif start < end:
            runs.append((start, end))
    return runs


def first_overlap(events: Iterable[tuple[int, int]]) -> tuple[Span, Span] | None:
    """Of two blocks that were live at once. An event is an address with its size, or with 0 for a free."""
    live: list[Span] = []
    for address, size in events:
        place, span = bisect_left(live, (address, 0)), (address, address + size)
        if not size:
            del live[place]
            continue
        for other in live[max(place - 1, 0) : place + 1]:
            if overlap(span, other):
                return span, other
        live.insert(place, span)
    return None


def covers(runs: list[Span], span: Span) -> bool:
    return any(start <= span[0] and span[1] <= end for start, end in runs)


def extent(segment: Segment) -> Span:
    return segment["address"], segment["address"] + segment["size"]


def chunks(segment: Segment) -> list[Span]:
    """The pieces that can go back to the driver one by one."""
    unit = (LARGE_CHUNK if segment["large"] else SMALL_CHUNK) if segment["expandable"] else segment["size"]
    return [(start, start + unit) for start in range(*extent(segment), unit)]


def show(span: Span) -> str:
    return f"{span[1] - span[0]} bytes at {span[0]:#x}"


class Ledger:
    """What is mapped and what is in use, according to the trace alone."""

    def __init__(self) -> None:
        self.mapped: list[Span] = []
        self.in_use: dict[int, int] = {}  # address -> requested size, until the free completes
        self.draining: set[int] = set()  # freed, but another stream may still use them
        self.events: Counter[str] = Counter()
        self.peak = 0

    @property
    def reserved(self) -> int:
        return sum(end - start for start, end in self.mapped)

    def enter(self, action: str, address: int, size: int) -> Iterator[Problem]:
        span = address, address + size
        self.events[action] += 1
        if action in (*SHRINKS, "alloc"):
            verb = "handed out" if action == "alloc" else "released"
            if not covers(self.mapped, span):
                yield Problem("trace", f"{show(span)} were {verb} but are not mapped")
            for start, length in self.in_use.items():
                if overlap(span, used := (start, start + length)):
                    yield Problem("overlap", f"{show(span)} were {verb} while {show(used)} are in use")
        if action in GROWS:
            if any(overlap(span, run) for run in self.mapped):
                yield Problem("trace", f"{show(span)} were mapped over mapped memory")
            self.mapped = merged([*self.mapped, span])
            self.peak = max(self.peak, self.reserved)
        elif action in SHRINKS:
            sides = [((a, min(b, span[0])), (max(a, span[1]), b)) for a, b in self.mapped]
            self.mapped = merged(piece for pair in sides for piece in pair)
        elif action == "alloc":
            self.in_use[address] = size
        elif action == "free_requested":
            self.draining.add(address)
        elif action == "free_completed":
            if address not in self.draining:
                yield Problem("trace", f"a free of {show(span)} completed that nobody requested")
            self.draining.discard(address)
            self.in_use.pop(address, None)

    def compare_snapshot(self, segments: list[Segment]) -> Iterator[Problem]:
        if (runs := merged(map(extent, segments))) != self.mapped:
            for span in sorted(set(runs) ^ set(self.mapped)):
                source = "snapshot" if span in runs else "trace"
                yield Problem("trace", f"only the {source} has a run of {show(span)}")
        for one, other in pairwise(sorted(map(extent, segments))):
            if overlap(one, other):
                yield Problem("overlap", f"segments of {show(one)} and {show(other)} overlap")
        listed = set()
        for segment in segments:
            blocks, whole = segment["blocks"], extent(segment)
            ends = [whole[0], *(address + size for address, size, _, _ in blocks)]
            if ends != [*(block[0] for block in blocks), whole[1]] or chunks(segment)[-1][1] != whole[1]:
                yield Problem("snapshot", f"blocks and chunks do not tile the segment of {show(whole)}")
            used = [block for block in blocks if block[3] != "inactive"]
            listed |= {(address, asked, state == "active_allocated") for address, _, asked, state in used}
        traced = {(address, size, address not in self.draining) for address, size in self.in_use.items()}
        for entry in sorted(listed ^ traced):
            address, size, live = entry
            source = "snapshot" if entry in listed else "trace"
            state = "live" if live else "awaiting its streams"
            yield Problem("snapshot", f"only the {source} has {show((address, address + size))} as {state}")

    def compare_statistics(self, segments: list[Segment], statistics: dict[str, int]) -> Iterator[Problem]:
        right = gauges(segments)
        right["num_ooms"], right["reserved_bytes.all.peak"] = self.events["oom"], self.peak
        right["num_device_alloc"] = sum(self.events[action] for action in GROWS)
        right["num_device_free"] = sum(self.events[action] for action in SHRINKS)
        right["memory_allocated"] = right["allocated_bytes.all.current"]
        right["memory_reserved"], right["max_memory_reserved"] = self.reserved, self.peak
        peak = "allocated_bytes.all.peak"  # which history.py judges
        right["max_memory_allocated"] = right[peak] = statistics.get(peak, 0)
        for name, value in statistics.items():
            if value != right[name]:
                text = f"{name} is {value}, not {right[name]}"
                yield Problem("statistics", text, ("statistics", name), f"got != {right[name]}")


def gauges(segments: list[Segment]) -> Counter[str]:
    """The statistics that a snapshot implies. Counts of segments and splits leave expandable ones out."""
    totals: Counter[str] = Counter()
    for segment in segments:
        classic = not segment["expandable"]
        own = Counter(reserved_bytes=segment["size"], segment=int(classic))
        for _, size, requested, state in segment["blocks"]:
            if state == "active_allocated":
                own["allocation"] += 1
                own["allocated_bytes"] += size
            if state != "inactive":
                own["active"] += 1
                own["active_bytes"] += size
                own["requested_bytes"] += requested
            elif classic and len(segment["blocks"]) > 1:
                own["inactive_split"] += 1
                own["inactive_split_bytes"] += size
        for name, value in own.items():
            totals[f"{name}.all.current"] += value
            totals[f"{name}.{'large' if segment['large'] else 'small'}_pool.current"] += value
    return totals


def compare_listings(segments: list[Segment], listings: list[list[Any]]) -> Iterator[Problem]:
    """Each has a pool, or None for all, and the addresses that its own snapshot gives."""
    for pool, addresses in listings:
        right = sorted(each["address"] for each in segments if pool in (None, each["pool"]))
        if addresses != right:
            source = "memory_snapshot()" if pool is None else f"snapshot() of the pool from step {pool}"
            yield Problem(
                "snapshot", f"{source} has {len(addresses)} segments, and not the right {len(right)}"
            )


def compare_driver(segments: list[Segment], access: list[list[Any]]) -> Iterator[Problem]:
    """`access` holds an address and the driver's flags there, None for no mapping."""
    answers = {address: (place, flags) for place, (address, flags) in enumerate(access)}
    for segment in segments:
        for start, _ in chunks(segment) if segment["expandable"] else ():
            place, flags = answers.pop(start, (len(access), "unknown"))
            if flags != READ_WRITE:
                text = f"torch calls {start:#x} mapped, but the driver's access flags there are {flags}"
                yield Problem("driver", text, ("access", place, 1), f"got != {READ_WRITE}")
    for address, (place, flags) in answers.items():
        if flags is not None:
            text = f"torch calls {address:#x} a hole, but the driver has a mapping there, with flags {flags}"
            yield Problem("driver", text, ("access", place, 1), "got is not None")
