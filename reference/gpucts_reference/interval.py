"""The form in which every reference answers: the allowed results of each element."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Interval:
    """Arrays of one shape. NaN bounds allow no number, so "no answer" is never a pass."""

    value: Floats
    """The right result, as near as float64 holds it."""
    low: Floats
    high: Floats
    nan: Bools
    """Where NaN is an allowed result."""
    weak: Bools
    """Where nearly anything is allowed. Such elements are judged but add to no total."""

    @classmethod
    def exactly(cls, value: ArrayLike) -> "Interval":
        """Only `value` itself; any NaN matches any NaN."""
        right = np.asarray(value, dtype=np.float64)
        return cls(right, right, right, np.isnan(right), np.zeros(right.shape, dtype=bool))

    @classmethod
    def between(cls, value: ArrayLike, low: ArrayLike, high: ArrayLike) -> "Interval":
        """The numbers from `low` to `high`, and never NaN."""
        right, lowest, highest = np.broadcast_arrays(*(np.asarray(v, np.float64) for v in (value, low, high)))
        nowhere = np.zeros(right.shape, dtype=bool)
        return cls(right, lowest, highest, nowhere, nowhere)

    def __getitem__(self, index: Any) -> "Interval":
        return Interval(
            self.value[index], self.low[index], self.high[index], self.nan[index], self.weak[index]
        )

    def admits(self, got: NDArray[Any]) -> Bools:
        """Which elements of `got` are allowed. Zeros compare equal whatever their sign."""
        return np.asarray(((got >= self.low) & (got <= self.high)) | (self.nan & np.isnan(got)))

    def error(self, got: NDArray[Any]) -> Floats:
        """Each error as a share of its tolerance: 0 is exact, 1 is the edge, inf is beyond measure."""
        with np.errstate(all="ignore"):
            share = (got - self.value) / (np.where(got > self.value, self.high, self.low) - self.value)
        share = np.asarray(np.abs(share))
        unmeasured = ~np.isfinite(share)
        if unmeasured.any():
            share[unmeasured] = np.where(self[unmeasured].admits(got[unmeasured]), 0, np.inf)
        return share

    def or_anything(self, where: Bools) -> "Interval":
        """Where nothing is promised, or nothing follows: weakly judged."""
        low, high = np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high)
        return Interval(self.value, low, high, np.asarray(self.nan | where), np.asarray(self.weak | where))

    def widened(self, other: "Interval", where: Bools) -> "Interval":
        """The hull of both intervals on the elements `where`, and this one elsewhere."""
        return replace(
            self,
            low=np.where(where, np.fmin(self.low, other.low), self.low),
            high=np.where(where, np.fmax(self.high, other.high), self.high),
            nan=self.nan | (where & other.nan),
        )
