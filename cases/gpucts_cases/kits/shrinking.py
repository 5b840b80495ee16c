"""Simpler lists and tables, for a property's `simpler`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from gpucts.host import Call
from gpucts.verdict import Mismatch

T = TypeVar("T")


def simpler_lists(items: list[T], simpler_item: Callable[[T], Iterable[T]]) -> Iterator[list[T]]:
    """First without runs of items, the longest first. Then with one item made simpler."""
    halves = {len(items) >> times for times in range(1, len(items).bit_length())}
    for length in sorted(halves | {min(2, len(items)), min(1, len(items))} - {0}, reverse=True):
        # Pairs start anywhere: a map and its unmap, say, go together or not at all.
        for start in range(0, len(items), 1 if length == 2 else length):
            yield items[:start] + items[start + length :]
    for place, item in enumerate(items):
        for other in simpler_item(item):
            yield [*items[:place], other, *items[place + 1 :]]


def shorter(
    key: str, simpler_item: Callable[[Any], Iterable[Any]]
) -> Callable[[Call, Mismatch], Iterator[Call]]:
    """The `simpler` of a property whose calls hold, under `key`, a list that may not be empty."""
    return lambda call, mismatch: (
        call | {key: less} for less in simpler_lists(call[key], simpler_item) if less
    )


def with_plain_value(table: Call, plain: Mapping[str, Any]) -> Iterator[Call]:
    """The table with one of its values replaced by the plain one."""
    return (table | {key: value} for key, value in plain.items() if table.get(key, value) != value)
