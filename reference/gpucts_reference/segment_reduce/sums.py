"""The results that a sum or a mean may have, in any order of evaluation."""

from typing import Any

import numpy as np

from gpucts_reference.formats import Format
from gpucts_reference.interval import Interval
from gpucts_reference.segment_reduce.geometry import Array, Segments

WEAK = 0.25
"""A check is weak if its interval is wider than this fraction of the terms' total magnitude."""


def wide_type(fmt: Format) -> type[np.floating[Any]]:
    """The type in which the reference works: at least 11 bits more precise, and of greater range."""
    return np.longdouble if fmt.name == "float64" else np.float64


def roundoff(working: Format) -> float:
    """Returns the relative error of one operation on the device, plus that of four in the reference."""
    return working.eps / 2 + 2 * float(np.finfo(wide_type(working)).eps)


def rounded(values: Array, working: Format, fmt: Format) -> Array:
    """Rounds a bound as the result is rounded. Rounding is monotonic, so it is still a bound."""
    return np.asarray(fmt.round(working.round(values) if working != fmt else values), np.float64)


def quotient(low: Array, high: Array, count: Array, working: Format) -> tuple[Array, Array]:
    """Returns bounds for a division by `count`, which the kernel may first round to `working` and invert."""
    converted = working.round(count)
    roundings = (count & (count - 1) > 0).astype(wide_type(working)) + (converted != count)
    slack = roundings * roundoff(working)
    low, high = (np.where(np.isinf(converted), 0, bound / converted) for bound in (low, high))
    return low * (1 - np.copysign(slack, low)), high * (1 + np.copysign(slack, high))


def shares(totals: Array, count: Array, fmt: Format, working: Format) -> Interval:
    """Returns the allowed results of dividing each total by its count."""
    low, high = (rounded(bound, working, fmt) for bound in quotient(totals, totals, count, working))
    return Interval(
        totals / count, low, high, np.isnan(totals / working.round(count)), np.zeros(low.shape, bool)
    )


def sums(
    segments: Segments, terms: Array, initial: float, fmt: Format, working: Format, mean: bool
) -> Interval:
    """Returns the allowed sums of `initial` and each segment's terms, added in `working`, or their means."""
    wide, unit = wide_type(fmt), roundoff(working)
    finite = np.isfinite(terms)
    special = segments.add(np.where(finite, 0, terms)) + (0 if np.isfinite(initial) else initial)
    terms, initial = np.where(finite, terms, 0), initial if np.isfinite(initial) else 0

    # In any order, every partial sum lies between -negative_sum and positive_sum, apart from rounding.
    positive_sum = segments.add(np.maximum(terms, 0), wide) + max(initial, 0)
    negative_sum = max(-initial, 0) - segments.add(np.minimum(terms, 0), wide)
    positives = segments.add(terms > 0) + (initial > 0)
    negatives = segments.add(terms < 0) + (initial < 0)

    # Adding and removing `shift` rounds to the finest grid on which `working` holds all those partial sums.
    grid = np.frexp(np.maximum(positive_sum, negative_sum))[1] - working.precision
    shift = np.ldexp(wide(1.5), grid + np.finfo(wide).nmant)
    shifts = segments.spread(shift)
    inexact = (segments.add((terms + shifts) - shifts != terms) > 0) | ((initial + shift) - shift != initial)
    step = np.where(inexact, unit, 0)

    value, scale = positive_sum - negative_sum, positive_sum + negative_sum
    error = np.maximum(positives + negatives - 1, 0) * step * scale
    low, high = value - error, value + error
    if (error > WEAK * scale).any():
        # Terms of one sign never add up to less than the largest of them.
        low = np.where(negatives, low, np.maximum(low, segments.reduce(np.maximum, terms, 0)))
        high = np.where(positives, high, np.minimum(high, segments.reduce(np.minimum, terms, 0)))
    may_reach_inf = positive_sum * (1 + (positives - 1) * step) > working.largest
    may_reach_minus_inf = negative_sum * (1 + (negatives - 1) * step) > working.largest
    low, high = np.where(may_reach_minus_inf, -np.inf, low), np.where(may_reach_inf, np.inf, high)
    nan = np.isnan(special) | ((may_reach_inf | (special > 0)) & (may_reach_minus_inf | (special < 0)))
    value, low, high = (np.where(special == 0, bound, special) for bound in (value, low, high))

    if mean:
        count = np.maximum(segments.lengths, 1)
        nan |= np.isinf(working.round(count)) & (np.isinf(low) | np.isinf(high))
        value, scale, (low, high) = value / count, scale / count, quotient(low, high, count, working)
    low, high = rounded(low, working, fmt), rounded(high, working, fmt)
    weak = high - low > WEAK * scale + fmt.smallest_normal
    return Interval(value.astype(np.float64), low, high, nan, weak)
