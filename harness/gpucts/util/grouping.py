"""Grouping by a key."""

from collections.abc import Iterable
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def group(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def largest_first(groups: dict[Key, list[Item]]) -> dict[Key, list[Item]]:
    return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))
