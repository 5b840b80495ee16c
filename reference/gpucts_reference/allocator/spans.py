"""Ranges of addresses, each as its start and its end."""

from bisect import bisect_left
from collections.abc import Iterable

Span = tuple[int, int]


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


def show(span: Span) -> str:
    return f"{span[1] - span[0]} bytes at {span[0]:#x}"
