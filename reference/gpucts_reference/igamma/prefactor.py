"""The factor x^a e^-x / Γ(a + 1) that both tails and the density share.

Its logarithm runs into the hundreds and is a difference of far larger terms, so this part alone is done in
extended precision.
"""

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

from gpucts_reference.interval import Floats

Wide = NDArray[np.longdouble]

STIRLING_FROM = 10
_TWO_PI = 8 * np.arctan(np.longdouble(1))

# Taylor coefficients of (1/Γ(1 + f) − 1)/f (DLMF 5.7.1), enough for 0 ≤ f ≤ 1.
_RECIPROCAL_GAMMA = (
    0.5772156649015329, -0.6558780715202539, -0.04200263503409524, 0.16653861138229148,
    -0.04219773455554433, -0.009621971527876973, 0.0072189432466631, -0.0011651675918590652,
    -0.00021524167411495098, 0.0001280502823881162, -2.013485478078824e-05, -1.2504934821426706e-06,
    1.133027231981696e-06, -2.056338416977607e-07, 6.116095104481416e-09, 5.002007644469223e-09,
    -1.18127457048702e-09, 1.0434267116911005e-10, 7.782263439905071e-12, -3.696805618642206e-12,
    5.100370287454476e-13, -2.0583260535665066e-14, -5.348122539423018e-15, 1.2267786282382608e-15,
    -1.1812593016974588e-16, 1.1866922547516004e-18, 1.4123806553180319e-18,
)  # fmt: skip

# Stirling's series for ln Γ, in powers of 1/a² (DLMF 5.11.1).
_STIRLING = (
    1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400, 43867 / 244188,
)  # fmt: skip


def reciprocal_gamma_excess(f: Floats) -> Wide:
    """1/Γ(1 + f) − 1 for 0 ≤ f ≤ 1, to full relative precision however small f is."""
    return np.asarray(f.astype(np.longdouble) * polyval(f, _RECIPROCAL_GAMMA))


def prefactor(a: Floats, x: Floats) -> tuple[Wide, Wide]:
    """`(exponent, scale)` with x^a e^-x / Γ(a + 1) = scale · e^exponent, for positive finite vectors."""
    exponent, scale = np.empty((2, a.size), np.longdouble)
    small = a < STIRLING_FROM
    for method, chosen in ((_by_recurrence, small), (_by_stirling, ~small)):
        at = np.flatnonzero(chosen)
        if at.size:
            exponent[at], scale[at] = method(a[at], x[at])
    return exponent, scale


def _by_recurrence(a: Floats, x: Floats) -> tuple[Wide, Wide]:
    factors = np.maximum(a - np.arange(int(a.max()))[:, None], 1)
    scale = (1 + reciprocal_gamma_excess(a - np.floor(a))) / factors.prod(axis=0, dtype=np.longdouble)
    return np.asarray(a * np.log(x, dtype=np.longdouble) - x), scale


def _by_stirling(a: Floats, x: Floats) -> tuple[Wide, Wide]:
    wide_a, wide_x = a.astype(np.longdouble), x.astype(np.longdouble)
    gap = wide_x - wide_a
    exponent = np.empty_like(gap)
    near = np.abs(x - a) < a / 2
    exponent[~near] = wide_a[~near] * np.log(wide_x[~near] / wide_a[~near]) - gap[~near]
    # Those two terms cancel near x = a. With r = (x − a)/(x + a), ln(x/a) = 2(r + r³/3 + r⁵/5 + …),
    # and the cancelling part can be taken out by hand.
    r = gap[near] / (wide_x[near] + wide_a[near])
    square = r * r
    rest = polyval(square.astype(np.float64), 1 / np.arange(7, 43, 2))
    odd_terms = square * (1 / np.longdouble(3) + square * (1 / np.longdouble(5) + square * rest))
    exponent[near] = r * (2 * wide_a[near] * odd_terms - gap[near])
    exponent -= polyval(1 / a / a, _STIRLING) / a
    return exponent, 1 / np.sqrt(_TWO_PI * wide_a)
