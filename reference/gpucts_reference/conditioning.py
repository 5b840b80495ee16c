"""Tolerances for any elementwise function, derived from its condition number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats, Interval

Array = NDArray[Any]
Formula = Callable[..., Array]
"""Takes one array of long doubles for each argument, and must be a few bits more precise than float64."""

ROUNDINGS = 32
"""The factor c in the tolerance c·eps·(|f| + Σ|x ∂f/∂x|)."""
WEAK_ABOVE = 0.01
"""A check is weak, and counts towards no total, if its relative tolerance is above this."""
_STORED_STEPS = 4
"""Autograd evaluates a derivative as a few tensor operations, each of which rounds to the dtype."""
_NUDGE = 2.0**-54
"""The relative step for estimating a slope. It is below one float64 ulp, so it cannot cross a pole."""
_FLOAT64_EPS = 2.0**-52
_COARSE_NUDGE = 2.0**-32
"""The step for a float64 formula. It is below one float32 ulp, and far above the formula's own errors."""


@dataclass(frozen=True)
class Float64Formula:
    """A formula that works in float64 only, as SciPy's functions do. Its own error widens the tolerance."""

    formula: Formula
    roundings: float = ROUNDINGS
    """Its own error, as the factor c with float64's eps."""

    def __call__(self, *arguments: Array) -> Array:
        result = self.formula(*(np.asarray(argument, np.float64) for argument in arguments))
        shape = np.broadcast_shapes(*map(np.shape, arguments))
        return np.broadcast_to(np.asarray(result, np.float64), shape)


@np.errstate(all="ignore")
def allowed(formula: Formula, arguments: Sequence[Floats], number: Format) -> Interval:
    """Allows the exact result for arguments within ROUNDINGS·eps, plus a relative error of ROUNDINGS·eps."""
    right, tolerance, weak = _conditioned(formula, arguments, number)
    return _stored(right, [right - tolerance, right + tolerance], weak, number)


@np.errstate(all="ignore")
def gradient(
    formula: Formula, derivative: Formula, arguments: Sequence[Floats], upstream: Floats, number: Format
) -> Interval:
    """Allows `upstream` times the derivative, which may be rounded first.

    Where the function itself is not finite, anything is allowed.
    """
    right, tolerance, weak = _conditioned(derivative, arguments, number)
    tolerance = tolerance + np.where(np.isfinite(right), _STORED_STEPS * number.eps / 2 * np.abs(right), 0)
    ends = [right - tolerance, right + tolerance]
    products = [upstream * end for end in (right, *ends, *(_rounded(end, number) for end in ends))]
    finite = np.isfinite(formula(*(argument.astype(np.longdouble) for argument in arguments)))
    return _stored(upstream * right, products, weak, number).or_anything(~finite)


def _conditioned(formula: Formula, arguments: Sequence[Floats], number: Format) -> tuple[Array, Array, Array]:
    """Returns the right results, their tolerances, and where those make the check weak."""
    wide = [argument.astype(np.longdouble) for argument in arguments]
    right, unit = np.asarray(formula(*wide), np.longdouble), ROUNDINGS * number.accumulator.eps
    nudge, slope_is_precise = _NUDGE, True
    if isinstance(formula, Float64Formula):
        unit += formula.roundings * _FLOAT64_EPS
        slope_is_precise = number.accumulator.eps > _COARSE_NUDGE
        nudge = _COARSE_NUDGE if slope_is_precise else _FLOAT64_EPS
    drift = np.zeros_like(right)
    for at, argument in enumerate(wide):
        nudged, above, below = (
            np.abs(formula(*wide[:at], argument * (1 + share), *wide[at + 1 :]) - right)
            for share in np.array([nudge, unit, -unit], np.longdouble)
        )
        by_slope, by_ends = np.fmax(nudged * (unit / nudge), 0), np.fmax(above, below)
        pole_between = (by_slope > 2 * by_ends) & (by_slope > np.abs(right))
        drift += np.where(pole_between, np.inf, np.fmax(by_slope if slope_is_precise else 0, by_ends))
    floor, finite = number.accumulator.smallest_normal, np.isfinite(right)
    weak = finite & (drift > np.maximum(WEAK_ABOVE * np.abs(right), floor))
    return right, np.where(finite, drift + unit * np.abs(right) + floor, 0), np.asarray(weak)


def _rounded(values: Array, number: Format) -> Floats:
    return number.round(number.accumulator.round(values)).astype(np.float64)


def _stored(right: Array, ends: Sequence[Array], weak: Array, number: Format) -> Interval:
    """Returns the interval that spans `ends` after rounding. Rounding is monotonic, so bounds stay bounds."""
    low, high = (np.asarray(_rounded(pick.reduce(ends), number)) for pick in (np.fmin, np.fmax))
    value = np.asarray(np.clip(right.astype(np.float64), low, high))
    nan = np.isnan(ends).any(0) | ((low == -np.inf) & (high == np.inf))
    return Interval(value, low, high, np.asarray(nan), weak)
