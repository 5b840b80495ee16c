"""The regularized incomplete gamma functions P and Q, and their derivative in x, over all of float64."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gpucts_reference.igamma import tails
from gpucts_reference.igamma.prefactor import Wide, prefactor, reciprocal_gamma_excess
from gpucts_reference.interval import Bools, Floats

_BLOCK = 8192
"""Points worked on at once, so that the temporaries stay in the processor's cache."""


@dataclass(frozen=True)
class Evaluation:
    """P, Q and the density at some points. All arrays have the same shape."""

    a: Floats
    x: Floats
    regular: Bools
    """Both arguments are positive and finite. The other points have exact values, set by convention."""
    p: Floats
    q: Floats
    density: Floats
    """∂P/∂x. It is NaN where P is NaN, and the one-sided limit at the ends of the domain."""
    log_density: Floats
    """The logarithm of the density, accurate even where that underflows. For regular points only."""
    slope: Floats
    """x·density/min(P, Q), also where both underflow. Regular points only."""


def regularized(a: ArrayLike, x: ArrayLike) -> tuple[Floats, Floats]:
    """`(P, Q)` in float64. The arguments broadcast."""
    found = evaluate(a, x)
    return found.p, found.q


def evaluate(a: ArrayLike, x: ArrayLike) -> Evaluation:
    if np.finfo(np.longdouble).nmant < 63:
        raise RuntimeError("the igamma reference needs a long double wider than float64, as Linux has")
    with np.errstate(all="ignore"):
        a, x = np.broadcast_arrays(np.asarray(a, np.float64), np.asarray(x, np.float64))
        regular = np.asarray((a > 0) & (x > 0) & (a < np.inf) & (x < np.inf))
        flat_a, flat_x = np.where(regular, a, 1).ravel(), np.where(regular, x, 1).ravel()
        columns = np.empty((5, a.size))
        for start in range(0, a.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            columns[:, block] = _regular(flat_a[block], flat_x[block])
        columns[:3, ~regular.ravel()] = _conventions(a[~regular], x[~regular])
    return Evaluation(a, x, regular, *(column.reshape(a.shape) for column in columns))


def _conventions(a: Floats, x: Floats) -> tuple[Floats, Floats, Floats]:
    """P, Q and the density where an argument is zero, infinite, negative or NaN."""
    undefined = ~((a >= 0) & (x >= 0)) | (a == x)
    p = np.where(undefined, np.nan, x > a)
    at_origin = np.select([a < 1, a == 1], [np.inf, 1.0], 0.0)
    return p, 1 - p, np.select([undefined, x == 0], [np.nan, at_origin], 0.0)


def _regular(a: Floats, x: Floats) -> tuple[Floats, ...]:
    """Returns P, Q, the density, its logarithm and the slope, for positive finite arguments."""
    exponent, scale = prefactor(a, x)
    scale *= a
    # Far below float64's range nothing but the logarithm is used, and underflow is slow in long double.
    weight = scale * np.exp(np.maximum(exponent, -2000))
    slope, is_lower = _slope(a, x)
    tail = weight / slope
    lower, upper = np.where(is_lower, tail, 1 - tail), np.where(is_lower, 1 - tail, tail)
    corner = np.flatnonzero((a <= 1) & (x <= 1) & (lower > 0.5))
    if corner.size:
        upper[corner] = _upper_near_origin(a[corner], x[corner])
        lower[corner] = 1 - upper[corner]
    larger = np.flatnonzero(tail > 0.5)
    slope[larger] = weight[larger] / np.minimum(lower[larger], upper[larger])
    log_density = exponent.astype(np.float64) + np.log((scale / a).astype(np.float64)) + np.log(a) - np.log(x)
    return *(v.astype(np.float64) for v in (lower, upper, weight / x)), log_density, slope.astype(np.float64)


def _slope(a: Floats, x: Floats) -> tuple[Wide, Bools]:
    """x·density/tail for the tail that can be summed without cancellation, and whether that tail is P."""
    is_lower = (x < a) | (x <= 1)
    large = a >= tails.QUADRATURE_FROM
    slope = np.empty(a.size, np.longdouble)
    if (at := np.flatnonzero(large)).size:
        slope[at] = 1 / tails.scaled_integral(a[at], x[at]).astype(np.longdouble)
    for chosen, terms in ((x <= 1, 19), (x > 1, 80)):
        if (at := np.flatnonzero(chosen & is_lower & ~large)).size:
            slope[at] = a[at].astype(np.longdouble) / tails.lower_series(a[at], x[at], terms)
    for chosen, terms in ((x < 4, 110), (x >= 4, 40)):
        if (at := np.flatnonzero(chosen & ~is_lower & ~large)).size:
            slope[at] = tails.upper_fraction(a[at], x[at], terms)
    return slope, is_lower


def _upper_near_origin(a: Floats, x: Floats) -> Wide:
    """Q for a, x ≤ 1. P is a product of three factors near 1 there, so the 1 is taken out of each."""
    power = np.expm1(a * np.log(x, dtype=np.longdouble))
    gamma = reciprocal_gamma_excess(a)
    series = a * tails.alternating_series(a, x)
    return np.asarray(-(power + (1 + power) * (gamma + (1 + gamma) * series)))
