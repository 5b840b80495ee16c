"""What a block must hold: word i of pattern p is p·2³² + i; bytes past the last word are p mod 255 + 1."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpucts_reference.allocator.observation import BlockSample
from gpucts_reference.allocator.transfers import PERIOD, Change, Copied, Filled, Grown, ReadBack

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


def right_sample(size: int, pattern: int, index: int) -> BlockSample:
    sampled = word(pattern, index) if size >= 8 else None
    return BlockSample(end(size, pattern), index, sampled, sampled)


def right_stretches(size: int, pattern: int) -> list[list[int]]:
    """A whole copy comes as [word - index, length] for each stretch in which that difference is constant."""
    return [[word(pattern, 0), size // 8]] if size >= 8 else []


def right_readings(changes: Iterable[Change]) -> Iterator[tuple[int, int, NDArray[np.uint8]]]:
    """Copies that are properly ordered give what they give one after another.

    For each step that reads a buffer back: its number, from 1, the buffer, and the bytes.
    """
    buffers = {}
    for number, change in enumerate(changes, 1):
        match change:
            case Filled(name, size):
                period = np.roll(np.arange(PERIOD, dtype=np.uint8), -number)
                buffers[name] = np.tile(period, size // PERIOD + 1)[:size]
            case Copied(source, start, target, at, count):
                buffers[target][at:][:count] = buffers[source][start:][:count]
            case Grown(name, by):
                buffers[name] = np.pad(buffers[name], (0, by))
            case ReadBack(name):
                yield number, name, buffers[name].copy()
