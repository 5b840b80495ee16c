"""The kinds of data that fill the segments. Each kind returns the flat terms of a `Segments`."""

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


def edge_terms(rng: Generator, segments: Segments) -> Array:
    """Picks one term of each segment: the first, the last, one next to a warp or block boundary, or any."""
    lengths = segments.lengths[segments.lengths > 0]
    near_width = rng.choice(layouts.boundary_sizes(max(lengths.max(initial=0), 4)), lengths.size)
    choices = [np.zeros_like(lengths), lengths - 1, near_width % lengths, rng.integers(lengths)]
    return np.asarray(np.cumsum(lengths) - lengths + np.choose(rng.integers(4, size=lengths.size), choices))


def exact(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Draws terms whose partial results are all exact in the dtype, so that one lost term in 100,000 shows.

    As many terms as possible differ from the identity, always including the first and the last. Together they
    use nearly all of the dtype's digits, so a narrower accumulator shows too.
    """
    count, ends = _count(segments), np.cumsum(segments.lengths)[segments.lengths > 0]
    room = fmt.max_exponent // 3 if reduce == "prod" else 2.0 ** (fmt.precision - 3)
    share = segments.spread(room / np.maximum(segments.lengths, 1))
    marked = rng.random(count) < share
    marked[ends - 1] = marked[ends[:-1]] = marked[:1] = marked[edge_terms(rng, segments)] = True
    if reduce == "prod":
        values = np.where(marked, rng.choice([0.5, 2], count), 1)
        values[edge_terms(rng, segments)] = rng.uniform(1, 2, ends.size)
        return np.asarray(values * _signs(rng, count))
    values = np.where(marked, np.ceil(rng.random(count) * 4 * np.maximum(share, 1)), 0)
    values *= _signs(rng, count if rng.random() < 0.5 else 1)
    if reduce in ("max", "min"):  # Only one term matters, and a kernel is likeliest to lose the last.
        values[ends - 1] = rng.uniform(5, 10, ends.size) * room * (1 if reduce == "max" else -1)
    return values


def ordinary(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Draws terms that use every bit of the significand, with results well inside the dtype's range."""
    values = rng.standard_normal(_count(segments))
    if reduce == "prod":
        return np.exp(values * segments.spread(8 / (segments.lengths + 8))) * _signs(rng, values.size)
    return values


def one_sign(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Draws terms of one sign, so that rounding errors add up and a wrong identity for max or min shows."""
    return np.asarray(np.abs(ordinary(rng, segments, fmt, reduce)) * rng.choice([-1, 1]))


def peak(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Makes one term of each segment much larger than the rest, at a place that kernels tend to lose."""
    values = ordinary(rng, segments, fmt, reduce)
    places = edge_terms(rng, segments)
    values[places] = rng.uniform(64, 128, places.size) * (-1 if reduce == "min" else 1)
    return values


def ties(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Draws very few distinct values, which may differ only in the sign of zero or in the last bit."""
    pools = [[1.0], [-1.0, 1.0], [0.0, -0.0, 1.0], [0.0, -0.0, -1.0], [1, 1 + fmt.eps], [-2.0, -1, 1, 2, 3]]
    return np.asarray(rng.choice(pools[rng.integers(len(pools))], _count(segments)))


def scaled(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Gives each segment's result its own magnitude, from subnormal to just past the largest number."""
    lowest, highest = 1 - fmt.max_exponent - fmt.precision, fmt.max_exponent + 1
    exponents = rng.integers(lowest - 20, highest + 12, segments.lengths.size).clip(lowest + 6, highest)
    if reduce == "prod":
        exponents = exponents / np.maximum(segments.lengths, 1)
    return np.asarray(ordinary(rng, segments, fmt, reduce) * np.exp2(segments.spread(exponents - 1.0)))


def full_range(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Gives each term its own magnitude, from the whole range of the dtype."""
    count, lowest = _count(segments), np.log2(fmt.smallest_subnormal)
    return _signs(rng, count) * np.exp2(rng.uniform(lowest, fmt.max_exponent + 1, count))


def one_special(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Puts one special value, such as NaN or infinity, among the exact terms of each segment."""
    values, places = exact(rng, segments, fmt, reduce), edge_terms(rng, segments)
    values[places] = rng.choice([*fmt.specials, np.nan, np.nan, 0], places.size)
    return values


def specials(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Mixes a few special values with each other."""
    return np.asarray(rng.choice(rng.choice([*fmt.specials, 2, -3], rng.integers(1, 5)), _count(segments)))


def special_pairs(rng: Generator, segments: Segments, fmt: Format, reduce: str) -> Array:
    """Starts and ends each segment with a special value. Successive segments cover every ordered pair."""
    values, lengths = exact(rng, segments, fmt, reduce), segments.lengths[segments.lengths > 0]
    first, last = np.divmod(np.arange(lengths.size) + rng.integers(1000), len(fmt.specials))
    values[np.cumsum(lengths) - lengths] = np.take(fmt.specials, first, mode="wrap")
    values[np.cumsum(lengths) - 1] = np.take(fmt.specials, last)
    return values


_KINDS = exact, ordinary, one_sign, peak, ties, scaled, full_range, one_special, specials, special_pairs
KINDS: dict[str, Kind] = {kind.__name__: kind for kind in _KINDS}

TIGHTLY_CHECKED = ("exact", "exact", "peak", "ordinary", "one_sign")
"""The kinds that have a tight tolerance in segments of any length. "exact" is drawn twice as often."""


def scalars(rng: Generator, count: int, fmt: Format, extreme: bool) -> Array:
    """Draws upstream gradients or initial values. `extreme` adds special values and any magnitude."""
    style = rng.integers(4 if extreme else 2)
    values = rng.choice([-2, -1, -0.5, 0.5, 1, 2, 3], count) if style == 0 else rng.standard_normal(count)
    if style == 2:
        values = np.where(rng.random(count) < 0.5, rng.choice(fmt.specials, count), values)
    if style == 3:
        values = np.ldexp(values, rng.integers(-fmt.max_exponent - fmt.precision, fmt.max_exponent, count))
    return fmt.round(values)
