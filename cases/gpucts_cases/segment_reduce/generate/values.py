"""The numbers that go into segments. Each kind fills the flat terms of `Segments`."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from gpucts_cases import layouts
from gpucts_reference.formats import Format
from gpucts_reference.segment_reduce.geometry import Array, Segments

Kind = Callable[[Generator, Segments, Format, str], Array]


def _count(segments: Segments) -> int:
    return int(segments.lengths.sum())


def _signs(rng: Generator, count: int) -> Array:
    return np.asarray(rng.integers(0, 2, count, np.int8) * 2.0 - 1)


def edge(rng: Generator, segments: Segments) -> Array:
    """One term of each segment: its first, its last, one next to a kernel's width, or any."""
    lengths = segments.lengths[segments.lengths > 0]
    near_width = rng.choice(layouts.boundary_sizes(max(lengths.max(initial=0), 4)), lengths.size)
    choices = [np.zeros_like(lengths), lengths - 1, near_width % lengths, rng.integers(lengths)]
    return np.asarray(np.cumsum(lengths) - lengths + np.choose(rng.integers(4, size=lengths.size), choices))


def exact(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Every partial result is exact in the format itself, so one term lost in 100,000 shows.

    As many terms as that permits differ from the identity, and always the first and the last. Between them
    they use nearly all of the format's digits, so a narrower accumulator shows too.
    """
    count, ends = _count(segments), np.cumsum(segments.lengths)[segments.lengths > 0]
    room = fmt.max_exponent // 3 if reduce == "prod" else 2.0 ** (fmt.precision - 3)
    share = segments.spread(room / np.maximum(segments.lengths, 1))
    marked = rng.random(count) < share
    marked[ends - 1] = marked[ends[:-1]] = marked[:1] = marked[edge(rng, segments)] = True
    if reduce == "prod":
        values = np.where(marked, rng.choice([0.5, 2], count), 1)
        values[edge(rng, segments)] = rng.uniform(1, 2, ends.size)
        return np.asarray(values * _signs(rng, count))
    values = np.where(marked, np.ceil(rng.random(count) * 4 * np.maximum(share, 1)), 0)
    values *= _signs(rng, count if rng.random() < 0.5 else 1)
    if reduce in ("max", "min"):  # They feel one term only, and the last is the likeliest to be lost.
        values[ends - 1] = rng.uniform(5, 10, ends.size) * room * (1 if reduce == "max" else -1)
    return values


def ordinary(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Every bit of the significand in use, and results well inside the range."""
    values = rng.standard_normal(_count(segments))
    if reduce == "prod":
        return np.exp(values * segments.spread(8 / (segments.lengths + 8))) * _signs(rng, values.size)
    return values


def one_sign(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Rounding errors pile up, and a wrong identity wins."""
    return np.asarray(np.abs(ordinary(rng, segments, fmt, reduce)) * rng.choice([-1, 1]))


def peak(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """One term of each segment stands out, at a place that kernels tend to lose."""
    values = ordinary(rng, segments, fmt, reduce)
    places = edge(rng, segments)
    values[places] = rng.uniform(64, 128, places.size) * (-1 if reduce == "min" else 1)
    return values


def ties(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Very few distinct values: equal, equal but for the sign of zero, or equal but for the last bit."""
    pools = [[1.0], [-1.0, 1.0], [0.0, -0.0, 1.0], [0.0, -0.0, -1.0], [1, 1 + fmt.eps], [-2.0, -1, 1, 2, 3]]
    return np.asarray(rng.choice(pools[rng.integers(len(pools))], _count(segments)))


def scaled(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Each segment's result has a magnitude of its own, from the subnormals to just past the largest."""
    lowest, highest = 1 - fmt.max_exponent - fmt.precision, fmt.max_exponent + 1
    exponents = rng.integers(lowest - 20, highest + 12, segments.lengths.size).clip(lowest + 6, highest)
    if reduce == "prod":
        exponents = exponents / np.maximum(segments.lengths, 1)
    return np.asarray(ordinary(rng, segments, fmt, reduce) * np.exp2(segments.spread(exponents - 1.0)))


def full_range(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Each term has a magnitude of its own."""
    count, lowest = _count(segments), np.log2(fmt.smallest_subnormal)
    return _signs(rng, count) * np.exp2(rng.uniform(lowest, fmt.max_exponent + 1, count))


def one_special(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Exact terms around one special value in each segment, which must survive or spoil the result."""
    values, places = exact(rng, segments, fmt, reduce), edge(rng, segments)
    values[places] = rng.choice([*fmt.specials, np.nan, np.nan, 0], places.size)
    return values


def specials(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """A few special values crossed with each other."""
    return np.asarray(rng.choice(rng.choice([*fmt.specials, 2, -3], rng.integers(1, 5)), _count(segments)))


def special_pairs(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Exact terms between two special values. Successive segments go through every ordered pair."""
    values, lengths = exact(rng, segments, fmt, reduce), segments.lengths[segments.lengths > 0]
    first, last = np.divmod(np.arange(lengths.size) + rng.integers(1000), len(fmt.specials))
    values[np.cumsum(lengths) - lengths] = np.take(fmt.specials, first, mode="wrap")
    values[np.cumsum(lengths) - 1] = np.take(fmt.specials, last)
    return values


_KINDS = exact, ordinary, one_sign, peak, ties, scaled, full_range, one_special, specials, special_pairs
KINDS: dict[str, Kind] = {kind.__name__: kind for kind in _KINDS}

SHARP = ("exact", "exact", "peak", "ordinary", "one_sign")
"""The kinds that are tightly judged in segments of any length."""


def scalars(rng: Generator, count: int, fmt: Format, hard: bool) -> Array:
    """Upstream gradients and initial values, of either sign."""
    style = rng.integers(4 if hard else 2)
    values = rng.choice([-2, -1, -0.5, 0.5, 1, 2, 3], count) if style == 0 else rng.standard_normal(count)
    if style == 2:
        values = np.where(rng.random(count) < 0.5, rng.choice(fmt.specials, count), values)
    if style == 3:
        values = np.ldexp(values, rng.integers(-fmt.max_exponent - fmt.precision, fmt.max_exponent, count))
    return fmt.round(values)
