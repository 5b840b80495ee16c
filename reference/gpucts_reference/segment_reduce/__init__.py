"""The allowed results and gradients of a segmented sum, mean, prod, max or min."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpucts_reference.formats import Format
from gpucts_reference.interval import Interval
from gpucts_reference.segment_reduce.geometry import Array, Segments
from gpucts_reference.segment_reduce.products import Products
from gpucts_reference.segment_reduce.sums import quotient, rounded, shares, sums

IDENTITIES = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "max": -np.inf, "min": np.inf}


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros((*lengths.shape[:-1], lengths.shape[-1] + 1), np.int64)
    np.cumsum(lengths, axis=-1, out=offsets[..., 1:])
    return offsets


def _map_arrays(change: Callable[[Array], Array], interval: Interval) -> Interval:
    return Interval(*map(change, (interval.value, interval.low, interval.high, interval.nan, interval.weak)))


class Reduction:
    """The reference for one call of segment_reduce.

    `data` and `initial` hold values of `fmt`. The reduced axis is the last axis of `offsets`. A right kernel
    computes in `fmt.accumulator`; pass another `working` format to model a kernel that computes in that.
    """

    def __init__(
        self, name: str, data: Array, offsets: Array, fmt: Format, initial: float | None = None
    ) -> None:
        if name not in IDENTITIES:
            raise ValueError(f"unknown reduction {name!r}: choose from {', '.join(IDENTITIES)}")
        self.name, self.fmt, self.initial = name, fmt, initial
        self.start = IDENTITIES[name] if initial is None else float(initial)
        self.segments = Segments(data.shape, offsets)
        self.terms = self.segments.terms(data).astype(np.float64)

    def forward(self, working: Format | None = None) -> Interval:
        working = working or self.fmt.accumulator
        with np.errstate(all="ignore"):
            if self.name in ("max", "min"):
                allowed = Interval.exactly(self._extremes)
            elif self.name == "prod":
                allowed = self._products.allowed(self.fmt, working, self._products.roundings(working))
            else:
                allowed = sums(self.segments, self.terms, self.start, self.fmt, working, self.name == "mean")
        if self.name == "mean" and self.initial is None:
            empty = self.segments.lengths == 0
            value, low, high = (
                np.where(empty, np.nan, v) for v in (allowed.value, allowed.low, allowed.high)
            )
            allowed = replace(allowed, value=value, low=low, high=high, nan=allowed.nan | empty)
        return _map_arrays(self.segments.as_output, allowed)

    @np.errstate(all="ignore")
    def mean_of_total(self, working: Format) -> Interval:
        """Models a mean whose sum is computed in `working`, rounded to `fmt`, and then divided.

        The count may be rounded to `fmt` too.
        """
        fmt, count = self.fmt, np.maximum(self.segments.lengths, 1)
        total = sums(self.segments, self.terms, self.start, fmt, working, mean=False)
        lows, highs = np.stack([quotient(total.low, total.high, count, f) for f in (fmt, fmt.accumulator)], 1)
        low, high = (rounded(bound, fmt.accumulator, fmt) for bound in (np.fmin(*lows), np.fmax(*highs)))
        nan = total.nan | (np.isinf(fmt.round(count)) & (np.isinf(total.low) | np.isinf(total.high)))
        return _map_arrays(self.segments.as_output, Interval(total.value / count, low, high, nan, total.weak))

    def gradient(self, upstream: Array, working: Format | None = None) -> Interval:
        working = working or self.fmt.accumulator
        with np.errstate(all="ignore"):
            if self.name == "prod":
                whole = self.times_upstream(upstream)
                # Dividing the whole product by a factor is a fair method as long as nothing leaves the range.
                roundings = whole.roundings(working)
                roundings = self.segments.spread(roundings + (roundings > 0))
                allowed = whole.without(self.segments, self._factors).allowed(self.fmt, working, roundings)
            else:
                totals = self.segments.totals(upstream).astype(np.float64)
                allowed = _map_arrays(
                    self.segments.spread, shares(totals, self.gradient_divisors, self.fmt, working)
                )
                if self.name in ("max", "min"):
                    allowed = _map_arrays(lambda array: np.where(self.is_extreme, array, False), allowed)
        return _map_arrays(self.segments.as_data, allowed)

    @cached_property
    def is_extreme(self) -> Array:
        """Marks the terms that max or min chose: the NaNs, or else those equal to the result."""
        return np.asarray(np.isnan(self.terms) | (self.terms == self.segments.spread(self._extremes)))

    @cached_property
    def gradient_divisors(self) -> Array:
        """What each segment's upstream gradient is divided by: its ties, its length, or 1."""
        if self.name in ("max", "min"):
            return np.maximum(self.segments.add(self.is_extreme, np.int64), 1)
        lengths = self.segments.lengths
        return np.maximum(lengths, 1) if self.name == "mean" else np.ones_like(lengths)

    def times_upstream(self, upstream: Array) -> Products:
        """Each segment's product, with its upstream gradient as one more factor."""
        return self._products.times(Products.of(self.segments.totals(upstream).astype(np.float64), self.fmt))

    @cached_property
    def _extremes(self) -> Array:
        choose = np.maximum if self.name == "max" else np.minimum
        return np.asarray(choose(self.segments.reduce(choose, self.terms, self.start), self.start))

    @cached_property
    def _factors(self) -> Products:
        return Products.of(self.terms, self.fmt)

    @cached_property
    def _products(self) -> Products:
        return self._factors.per_segment(self.segments).times(Products.of(np.array([self.start]), self.fmt))
