"""Four methods to compute one tail of the gamma distribution, divided by the prefactor x^a e^-x / Γ(a + 1).

Each takes a fixed number of steps and adds the smallest terms first, so the cost does not grow with a and
rounding errors do not pile up. __init__.py chooses the method for each point.
"""

import numpy as np
from numpy.polynomial.legendre import Legendre, leggauss

from gpucts_reference.igamma.prefactor import Wide
from gpucts_reference.interval import Floats

QUADRATURE_FROM = 50
_NODES = 24
_POWERS = 22
_CUTOFF = 42.0
"""The integrand is followed until it has fallen by about e^-42."""


def lower_series(a: Floats, x: Floats, terms: int) -> Floats:
    """P/prefactor = Σ xⁿ/((a + 1)…(a + n)) (DLMF 8.7.1)."""
    total = np.ones_like(a)
    for n in range(terms, 0, -1):
        total *= x
        total /= a + n
        total += 1
    return total


def upper_fraction(a: Floats, x: Floats, terms: int) -> Floats:
    """a·prefactor/Q, by Legendre's continued fraction (the even part of DLMF 8.9.2)."""
    gap = x - a
    rest = np.zeros_like(a)
    for n in range(terms, 0, -1):
        rest += gap
        rest += 2 * n + 1
        np.divide(a - n, rest, out=rest)
        rest *= n
    return gap + 1 + rest


def alternating_series(a: Floats, x: Floats) -> Wide:
    """Σ (−x)ⁿ/(n!(a + n)) from n = 1, for x ≤ 1 (DLMF 8.7.3)."""
    total = np.zeros_like(a)
    for n in range(19, 1, -1):
        total += 1 / (a + n)
        total *= x
        total /= -n
    # Q is a quarter of this sum at x = 1, so the leading term needs the extra bits.
    return np.asarray(-x * (total + 1 / (a.astype(np.longdouble) + 1)), np.longdouble)


def _gauss_legendre() -> tuple[Floats, Floats]:
    """Nodes and weights on [0, 1]. NumPy's own are a few digits short near the ends, so they are polished."""
    legendre = Legendre(np.eye(_NODES + 1, dtype=np.longdouble)[_NODES])
    roots = leggauss(_NODES)[0].astype(np.longdouble)
    roots -= legendre(roots) / legendre.deriv()(roots)
    weights = 1 / ((1 - roots**2) * legendre.deriv()(roots) ** 2)
    return ((1 + roots) / 2).astype(np.float64), weights.astype(np.float64)


_ABSCISSAE, _WEIGHTS = _gauss_legendre()
_NODE_POWERS = _ABSCISSAE[:, None] ** np.arange(1, _POWERS + 1)


def scaled_integral(a: Floats, x: Floats) -> Floats:
    """tail/(a·prefactor) = ∫ exp(−(x − a)u − x(eᵘ − 1 − u)) |du|, with u from 0 away from the peak.

    The variable is u = ln(t/x), scaled to the reach of the integrand, whose shape is then between a
    Gaussian and an exponential whatever a is.
    """
    half_gap = np.abs(x - a) / 2
    direction = np.where(x < a, -1.0, 1.0)
    reach = np.zeros_like(a)
    for _ in range(2):  # eᵘ − 1 − u is close to e^(u/3)·u²/2, which leaves a quadratic to solve
        width = np.sqrt(x) * np.sqrt(_CUTOFF / 2 * np.exp(reach / 3))
        reach = direction * (_CUTOFF / 2) / (half_gap / 2 + np.hypot(half_gap, width) / 2)
    taylor = np.empty((_POWERS, a.size))
    taylor[0] = -x * reach
    for k in range(1, _POWERS):
        np.multiply(taylor[k - 1], reach / (k + 1), out=taylor[k])
    taylor[0] = (a - x) * reach
    # einsum, not @: a threaded BLAS would fight the other test processes for cores.
    integrand = np.exp(np.einsum("nk,kp->np", _NODE_POWERS, taylor))
    return np.asarray(np.abs(reach) * np.einsum("n,np->p", _WEIGHTS, integrand))
