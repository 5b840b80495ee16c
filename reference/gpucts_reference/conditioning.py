"""Tolerances for any elementwise function, from its conditioning. docs/tolerances.md gives the rule."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats, Interval

Array = NDArray[Any]
Formula = Callable[..., Array]
"""Takes an array of long doubles for each argument, and is a few bits more precise than float64."""

ROUNDINGS = 32
"""The c of c·eps·(|f| + Σ|x ∂f/∂x|)."""
WEAK_ABOVE = 0.01
_STORED_STEPS = 4
"""Autograd evaluates a derivative as a few operations on tensors, and each rounds to their type."""
_NUDGE = 2.0**-54
"""Too little to reach the next float64, and so a pole."""


@np.errstate(all="ignore")
def allowed(formula: Formula, arguments: Sequence[Floats], number: Format) -> Interval:
    """What is right for arguments ROUNDINGS roundings away, and then rounded as often again."""
    right, tolerance, weak = _conditioned(formula, arguments, number)
    return _stored(right, [right - tolerance, right + tolerance], weak, number)


@np.errstate(all="ignore")
def gradient(
    formula: Formula, derivative: Formula, arguments: Sequence[Floats], upstream: Floats, number: Format
) -> Interval:
    """`upstream` times a derivative that may be stored first. Anything, where the function is not finite."""
    right, tolerance, weak = _conditioned(derivative, arguments, number)
    tolerance = tolerance + np.where(np.isfinite(right), _STORED_STEPS * number.eps / 2 * np.abs(right), 0)
    ends = [right - tolerance, right + tolerance]
    products = [upstream * end for end in (right, *ends, *(_rounded(end, number) for end in ends))]
    finite = np.isfinite(formula(*(argument.astype(np.longdouble) for argument in arguments)))
    return _stored(upstream * right, products, weak, number).or_anything(~finite)


def _conditioned(formula: Formula, arguments: Sequence[Floats], number: Format) -> tuple[Array, Array, Array]:
    """The right results, their tolerances, and where those are weak."""
    wide = [argument.astype(np.longdouble) for argument in arguments]
    right, unit = np.asarray(formula(*wide), np.longdouble), ROUNDINGS * number.accumulator.eps
    drift = np.zeros_like(right)
    for at, argument in enumerate(wide):
        nudged, above, below = (
            np.abs(formula(*wide[:at], argument * (1 + share), *wide[at + 1 :]) - right)
            for share in np.array([_NUDGE, unit, -unit], np.longdouble)
        )
        by_slope, by_ends = np.fmax(nudged * (unit / _NUDGE), 0), np.fmax(above, below)
        pole_between = (by_slope > 2 * by_ends) & (by_slope > np.abs(right))
        drift += np.where(pole_between, np.inf, np.fmax(by_slope, by_ends))
    floor, finite = number.accumulator.smallest_normal, np.isfinite(right)
    weak = finite & (drift > np.maximum(WEAK_ABOVE * np.abs(right), floor))
    return right, np.where(finite, drift + unit * np.abs(right) + floor, 0), np.asarray(weak)


def _rounded(values: Array, number: Format) -> Floats:
    return number.round(number.accumulator.round(values)).astype(np.float64)


def _stored(right: Array, ends: Sequence[Array], weak: Array, number: Format) -> Interval:
    """Rounding keeps order, so bounds that are rounded like the result are still bounds."""
    low, high = (np.asarray(_rounded(pick.reduce(ends), number)) for pick in (np.fmin, np.fmax))
    value = np.asarray(np.clip(right.astype(np.float64), low, high))
    nan = np.isnan(ends).any(0) | ((low == -np.inf) & (high == np.inf))
    return Interval(value, low, high, np.asarray(nan), weak)
