"""The results that a device may give for P, Q and their derivative in x."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpucts_reference.conditioning import ROUNDINGS, WEAK_ABOVE
from gpucts_reference.formats import Format
from gpucts_reference.igamma import Evaluation
from gpucts_reference.interval import Bools, Floats, Interval

_LARGEST = float(np.finfo(np.float64).max)


@dataclass(frozen=True)
class Allowed:
    """Intervals for the points of one evaluation, when a device computes them in `format`."""

    at: Evaluation
    format: Format

    @property
    def unit(self) -> float:
        """The relative error allowed in each argument and in the result."""
        return ROUNDINGS * self.format.accumulator.eps

    @cached_property
    def tail_condition(self) -> Floats:
        """The condition number (|x ∂f/∂x| + |a ∂f/∂a|)/f of the smaller tail f. Its a term is estimated."""
        a, x = self.at.a, self.at.x
        with np.errstate(all="ignore"):
            # |a ∂f/∂a| over |x ∂f/∂x|, joined from its limits for large a and for small a.
            ratio = x / (a + 1)
            log_x = np.log(x)
            secant = np.where(np.abs(ratio - 1) < 1e-3, 1, (log_x - np.log1p(a)) / (ratio - 1))
            in_a = secant * (a / (a + 1)) + (np.log1p(x) - log_x) / (a + 1)
            return np.where(self.at.regular, np.minimum(self.at.slope * (1 + in_a), _LARGEST), 0)

    @cached_property
    def density_condition(self) -> Floats:
        """The condition number of the density, with ψ(a) approximated by ln(a + ½) − 1/a."""
        a, x = self.at.a, self.at.x
        with np.errstate(all="ignore"):
            log_ratio = np.where(
                a > 1, np.log(np.maximum(x / (a + 0.5), 5e-324)), np.log(x) - np.log(a + 0.5)
            )
            condition = np.abs(a - x - 1) + np.abs(a * log_ratio + 1)
            return np.where(self.at.regular, np.minimum(condition, _LARGEST), 0)

    @cached_property
    def _tail_drift(self) -> tuple[Floats, Floats]:
        at = self.at
        with np.errstate(all="ignore"):
            log_tail = at.log_density + np.log(at.x) - np.log(at.slope)
            return _drift(np.minimum(at.p, at.q), log_tail, self.unit * self.tail_condition)

    def probability(self, upper: bool) -> Interval:
        """Returns the interval of Q if `upper`, else of P. Either may fall by as much as the other rises."""
        value, other = (self.at.q, self.at.p) if upper else (self.at.p, self.at.q)
        fall, rise = self._tail_drift
        smaller = value <= other
        below, above = np.where(smaller, fall, rise), np.where(smaller, rise, fall)
        return self._around(
            value, np.minimum(below, value), np.minimum(above, other), self._weak(value, rise)
        )

    def gradient(self, upstream: Floats) -> Interval:
        """Returns the interval of upstream · ∂P/∂x, for a finite upstream. For Q, negate `upstream`."""
        return self.drifted_gradient(upstream, self.unit * self.density_condition, self.format.accumulator)

    def drifted_gradient(self, upstream: Floats, share: Floats, held_in: Format) -> Interval:
        """Like `gradient`, if ln(density) is off by up to `share` and the density is kept in `held_in`."""
        at = self.at
        floor = max(held_in.accumulator.smallest_normal, held_in.smallest_subnormal)
        with np.errstate(all="ignore"):
            density = np.where(at.regular, np.minimum(at.density, _LARGEST), at.density)
            size = np.abs(upstream)
            fall, rise = _drift(density, at.log_density, share)
            # The density may underflow or overflow before it is multiplied.
            overflows = density + rise >= held_in.largest * (1 - self.unit)
            inward, outward = size * (fall + floor), np.where(overflows, np.inf, size * (rise + floor))
            positive = upstream >= 0
            found = self._around(
                np.where(at.regular, np.clip(upstream * density, -_LARGEST, _LARGEST), upstream * density),
                np.where(positive, inward, outward),
                np.where(positive, outward, inward),
                self._weak(density, rise),
            )
        # Autograd promises nothing outside a function's domain.
        outside_domain = np.isnan(at.p) & ~np.isnan(at.a) & ~np.isnan(at.x)
        nan = found.nan | (at.regular & overflows & (upstream == 0))
        return replace(found, nan=nan).or_anything(outside_domain)

    def _weak(self, value: Floats, rise: Floats) -> Bools:
        limit = np.maximum(WEAK_ABOVE * value, self.format.accumulator.smallest_normal)
        return np.asarray(self.at.regular & (rise > limit))

    @np.errstate(all="ignore")
    def _around(self, value: Floats, below: Floats, above: Floats, weak: Bools) -> Interval:
        """Allows `below` and `above` around `value`, plus the result's own rounding and underflow."""
        margin = self.unit * np.abs(value) + self.format.accumulator.smallest_normal
        return self.stored(
            Interval(value, value - below - margin, value + above + margin, np.isnan(value), weak)
        )

    @np.errstate(all="ignore")
    def stored(self, computed: Interval) -> Interval:
        """Widens an interval by the rounding to the format. Results at special points stay exact."""
        low, high = computed.low, computed.high
        if self.format is not self.format.accumulator:
            low, high = low - self._half_ulp(low), high + self._half_ulp(high)
        low, high = (np.where(self.at.regular, bound, computed.value) for bound in (low, high))
        low = np.where(low < -self.format.largest, -np.inf, low)
        return replace(computed, low=low, high=np.where(high > self.format.largest, np.inf, high))

    def _half_ulp(self, value: Floats) -> Floats:
        exponent = np.frexp(np.maximum(np.abs(value), self.format.smallest_normal))[1]
        return np.asarray(np.ldexp(self.format.eps / 4, exponent))


def _drift(value: Floats, log_value: Floats, share: Floats) -> tuple[Floats, Floats]:
    """Returns how far a value, even an underflowed one, can fall and rise if its log moves by `share`."""
    loss = -np.expm1(-share)
    return value * loss, np.exp(log_value + share) * loss
