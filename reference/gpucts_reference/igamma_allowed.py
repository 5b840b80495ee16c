"""The results that a device may give for P, Q and d/dx. docs/igamma.md derives the tolerances."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpucts_reference.formats import Format
from gpucts_reference.igamma import Evaluation
from gpucts_reference.interval import Floats, Interval

ROUNDINGS = 32
"""The c of c·eps·(|f| + |x ∂f/∂x| + |a ∂f/∂a|)."""
WEAK_ABOVE = 0.01


@dataclass(frozen=True)
class Allowed:
    """Intervals for the points of one evaluation, when a device computes them in `format`."""

    at: Evaluation
    format: Format

    @property
    def unit(self) -> float:
        return ROUNDINGS * self.format.accumulator.eps

    @cached_property
    def tail_condition(self) -> Floats:
        """(|x ∂f/∂x| + |a ∂f/∂a|)/f for the smaller tail f. The second term is an estimate."""
        a, x = self.at.a, self.at.x
        with np.errstate(all="ignore"):
            # |a ∂f/∂a| over |x ∂f/∂x|, joined from its limits for large a and for small a.
            ratio = x / (a + 1)
            log_x = np.log(x)
            secant = np.where(np.abs(ratio - 1) < 1e-3, 1, (log_x - np.log1p(a)) / (ratio - 1))
            in_a = secant * (a / (a + 1)) + (np.log1p(x) - log_x) / (a + 1)
            return np.where(self.at.regular, np.minimum(self.at.slope * (1 + in_a), np.finfo(float).max), 0)

    @cached_property
    def density_condition(self) -> Floats:
        """The same for the density, with ψ(a) taken as ln(a + ½) − 1/a."""
        a, x = self.at.a, self.at.x
        with np.errstate(all="ignore"):
            log_ratio = np.where(
                a > 1, np.log(np.maximum(x / (a + 0.5), 5e-324)), np.log(x) - np.log(a + 0.5)
            )
            condition = np.abs(a - x - 1) + np.abs(a * log_ratio + 1)
            return np.where(self.at.regular, np.minimum(condition, np.finfo(float).max), 0)

    @cached_property
    def _tail_drift(self) -> tuple[Floats, Floats]:
        at = self.at
        with np.errstate(all="ignore"):
            log_tail = at.log_density + np.log(at.x) - np.log(at.slope)
            return _drift(np.minimum(at.p, at.q), log_tail, self.unit * self.tail_condition)

    def probability(self, upper: bool) -> Interval:
        """Q if `upper`, else P. One tail falls by what the other rises."""
        value, other = (self.at.q, self.at.p) if upper else (self.at.p, self.at.q)
        fall, rise = self._tail_drift
        smaller = value <= other
        return self._around(value, np.where(smaller, fall, rise), np.where(smaller, rise, fall), 0, 1)

    def gradient(self, upstream: Floats) -> Interval:
        """upstream · ∂P/∂x, for a finite upstream. Negate it for Q."""
        floor = self.format.accumulator.smallest_normal
        with np.errstate(all="ignore"):
            density, size = self.at.density, np.abs(upstream)
            fall, rise = _drift(density, self.at.log_density, self.unit * self.density_condition)
            # The density may underflow or overflow before it is multiplied.
            fall, rise = size * (fall + floor), size * (rise + floor)
            overflows = density * (1 + self.unit * (1 + self.density_condition)) > self.format.largest
            rise = np.where(overflows, np.inf, rise)
            positive = upstream >= 0
            below, above = np.where(positive, fall, rise), np.where(positive, rise, fall)
            return self._around(upstream * density, below, above, -np.inf, np.inf)

    def _around(self, value: Floats, below: Floats, above: Floats, least: float, most: float) -> Interval:
        """Adds the roundings of the result itself and the underflow floor to a drift."""
        regular, floor = self.at.regular, self.format.accumulator.smallest_normal
        with np.errstate(all="ignore"):
            size = np.abs(value)
            weak = regular & ~(np.maximum(below, above) <= np.maximum(WEAK_ABOVE * size, 16 * floor))
            margin = self.unit * size + floor
            if self.format is not self.format.accumulator:
                binade = np.ldexp(0.5, np.frexp(np.maximum(size + margin, self.format.smallest_normal))[1])
                margin += binade * self.format.eps / 2
            low, high = np.fmax(value - below - margin, least), np.fmin(value + above + margin, most)
            low, high = np.where(regular, low, value), np.where(regular, high, value)
            low = np.where(low < -self.format.largest, -np.inf, low)
            high = np.where(high > self.format.largest, np.inf, high)
        return Interval(value, low, high, np.isnan(value), weak)


def _drift(value: Floats, log_value: Floats, share: Floats) -> tuple[Floats, Floats]:
    """How far a value falls and rises when its logarithm moves by `share`, even from below underflow."""
    loss = -np.expm1(-share)
    return value * loss, np.exp(log_value + share) * loss
