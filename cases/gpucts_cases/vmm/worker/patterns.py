"""Numbered contents for a chunk. Pattern n is one stream of noise, read from its byte n on."""

import functools
import random

PATTERNS = 4096
SAMPLE = 16
"""Enough bytes to tell the patterns apart."""


@functools.cache
def _noise(chunk: int) -> bytes:
    return random.Random(0).randbytes(chunk + PATTERNS)


def pattern_bytes(first: int, chunks: int, chunk: int) -> bytes:
    noise = memoryview(_noise(chunk))
    return b"".join(noise[number : number + chunk] for number in range(first, first + chunks))


def identify(data: bytes, offset: int, chunk: int) -> int | str:
    """The number of the pattern that has `data` at this offset in a chunk, or else what the bytes are."""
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
