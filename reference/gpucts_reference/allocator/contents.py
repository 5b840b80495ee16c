"""What a block must hold: word i of pattern p is p·2³² + i; bytes past the last word are p mod 255 + 1."""

from functools import lru_cache
from typing import Any

import numpy as np

ROW = 1024


def word(pattern: int, index: int) -> int:
    return (pattern << 32) + index


@lru_cache(maxsize=256)
def checksum(size: int, pattern: int) -> int:
    """The sums of rows of 1024 words, the first weighted by 1, the next by 2, and so on, modulo 2⁶⁴."""
    starts = np.arange(0, size // 8, ROW, dtype=np.int64)
    lengths = np.minimum(ROW, size // 8 - starts)
    sums = lengths * (starts + word(pattern, 0)) + lengths * (lengths - 1) // 2
    return int(sums @ np.arange(1, len(sums) + 1)) % 2**64


def end(size: int, pattern: int) -> list[int]:
    last = word(pattern, size // 8 - 1).to_bytes(8, "little") if size >= 8 else b""
    return [*last, *[pattern % 255 + 1] * (size % 8)][-8:]


def right_reading(size: int, pattern: int, index: int) -> dict[str, Any]:
    """The checksum by kernel, the last bytes by copy, and word `index` by copy and by item()."""
    sampled = dict.fromkeys(("copy", "item"), word(pattern, index)) if size >= 8 else {}
    return {"checksum": checksum(size, pattern), "end": end(size, pattern), **sampled}


def right_stretches(size: int, pattern: int) -> list[list[int]]:
    """A whole copy comes as [word - index, length] for each stretch in which that difference is constant."""
    return [[word(pattern, 0), size // 8]] if size >= 8 else []
