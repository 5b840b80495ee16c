"""The answer of every reference: an interval of allowed results for each element."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Interval:
    """The allowed results, as arrays of one shape. NaN bounds allow no number, so a missing answer fails."""

    value: Floats
    """The right result, as near as float64 holds it."""
    low: Floats
    high: Floats
    nan: Bools
    """Where NaN is an allowed result."""
    weak: Bools
    """Where the interval is so wide that it says little. Such elements are checked, but add to no total."""

    @classmethod
    def exactly(cls, value: ArrayLike) -> "Interval":
        """Allows only `value` itself. Any NaN matches any NaN."""
        right = np.asarray(value, dtype=np.float64)
        return cls(right, right, right, np.isnan(right), np.zeros(right.shape, dtype=bool))

    @classmethod
    def between(cls, value: ArrayLike, low: ArrayLike, high: ArrayLike) -> "Interval":
        """Allows the numbers from `low` to `high`, and never NaN."""
        right, lowest, highest = np.broadcast_arrays(*(np.asarray(v, np.float64) for v in (value, low, high)))
        nowhere = np.zeros(right.shape, dtype=bool)
        return cls(right, lowest, highest, nowhere, nowhere)

    def __getitem__(self, index: Any) -> "Interval":
        return Interval(
            self.value[index], self.low[index], self.high[index], self.nan[index], self.weak[index]
        )

    def admits(self, got: NDArray[Any]) -> Bools:
        """Returns which elements of `got` are allowed. Zeros compare equal whatever their sign."""
        return np.asarray(((got >= self.low) & (got <= self.high)) | (self.nan & np.isnan(got)))

    def error(self, got: NDArray[Any]) -> Floats:
        """Returns each error as a fraction of its tolerance: 0 is exact, and 1 is the limit."""
        with np.errstate(all="ignore"):
            share = (got - self.value) / (np.where(got > self.value, self.high, self.low) - self.value)
        share = np.asarray(np.abs(share))
        unmeasured = ~np.isfinite(share)
        if unmeasured.any():
            share[unmeasured] = np.where(self[unmeasured].admits(got[unmeasured]), 0, np.inf)
        return share

    def or_anything(self, where: Bools) -> "Interval":
        """Allows any result for the elements `where`, and marks them as weak."""
        low, high = np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high)
        return Interval(self.value, low, high, np.asarray(self.nan | where), np.asarray(self.weak | where))

    def widened(self, other: "Interval", where: Bools) -> "Interval":
        """Returns this interval, extended to include `other` for the elements `where`."""
        return replace(
            self,
            low=np.where(where, np.fmin(self.low, other.low), self.low),
            high=np.where(where, np.fmax(self.high, other.high), self.high),
            nan=self.nan | (where & other.nan),
        )
