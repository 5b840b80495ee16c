"""Numbered contents for a chunk. Pattern n is one stream of noise, read from its byte n on."""

import functools
import random

PATTERNS = 4096
PAGE = 4096
SAMPLE = 16
"""Enough bytes to tell the patterns apart."""


@functools.cache
def _noise(chunk: int) -> bytes:
    return random.Random(0).randbytes(chunk + PATTERNS)


def pattern_bytes(first: int, chunks: int, chunk: int) -> bytes:
    noise = memoryview(_noise(chunk))
    return b"".join(noise[number : number + chunk] for number in range(first, first + chunks))


def identify(data: bytes, offset: int, chunk: int) -> int | str:
    """Returns the number of the pattern that has `data` at this offset in a chunk, or describes the bytes."""
    noise = _noise(chunk)
    start = noise.find(data[:SAMPLE], offset, offset + PATTERNS + SAMPLE)
    if start < 0:
        return f"bytes {data[:8].hex()}…" if any(data[:SAMPLE]) else "zeros"
    if not noise.startswith(data, start):
        wrong = next(
            at for at, (got, right) in enumerate(zip(data, noise[start:], strict=False)) if got != right
        )
        return f"pattern {start - offset} up to byte {offset + wrong} only"
    return start - offset


def patterns_in(data: bytes, chunk: int) -> list[int | str]:
    return [identify(data[at : at + chunk], 0, chunk) for at in range(0, len(data), chunk)]
