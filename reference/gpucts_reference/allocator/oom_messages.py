"""Reads torch's out-of-memory message."""

import re
from typing import NamedTuple

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_PLACES = {
    "requested": "Tried to allocate {}",
    "allowed": "{} allowed",
    "allocated": "{} is allocated by PyTorch",
    "in_private_pools": "{} allocated in private pools",
    "unallocated": "{} is reserved by PyTorch but unallocated",
}


class Figure(NamedTuple):
    bytes: int
    precision: int

    def could_be(self, least: int, most: int) -> bool:
        return least - self.precision <= self.bytes <= most + self.precision


def figures_in(message: str) -> dict[str, Figure]:
    """Each is rounded to two decimals."""
    amount = rf"(\d+(?:\.\d+)?) ({'|'.join(_UNITS)})"
    return {
        name: Figure(round(float(found[1]) * _UNITS[found[2]]), _UNITS[found[2]] // 100)
        for name, place in _PLACES.items()
        if (found := re.search(place.format(amount), message))
    }


def advises_expandable_segments(message: str) -> bool:
    return bool(re.search(r"try setting \w+=expandable_segments:True", message))
