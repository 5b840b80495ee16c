"""The derivatives of the density, which are the second derivatives of P."""

import numpy as np

from gpucts_reference.conditioning import Array
from gpucts_reference.igamma import evaluate

_BERNOULLI = np.array([-691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6])  # B12 down to B2
_SHIFT = 20


@np.errstate(all="ignore")
def in_x(a: Array, x: Array) -> Array:
    """Returns the density's derivative in x. At x = 0 it is the one-sided limit."""
    at_origin = np.select([a < 1, a == 1, a < 2, a == 2], [-np.inf, -1, np.inf, 1], 0)
    return _times_density(a, x, (a - 1) / x - 1, np.where((x == 0) & (a > 0), at_origin, 0))


@np.errstate(all="ignore")
def in_a(a: Array, x: Array) -> Array:
    """Returns the density's derivative in a. At a = 0 and at x = 0 it is the one-sided limit."""
    z = a + _SHIFT
    series = np.log(z) - 1 / (2 * z) - np.polyval(_BERNOULLI / range(12, 0, -2), 1 / z**2) / z**2
    digamma = series - sum(1 / (a + step) for step in range(_SHIFT))
    at_ends = np.select([a == 0, (x == 0) & (a <= 1)], [np.exp(-x) / x, -np.inf], 0)
    return _times_density(a, x, np.log(x) - digamma, at_ends)


def _times_density(a: Array, x: Array, factor: Array, at_ends: Array) -> Array:
    found = evaluate(a, x)
    return np.where(found.regular, found.density * factor, np.where(np.isnan(found.p), np.nan, at_ends))
