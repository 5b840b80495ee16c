"""The results that a product may have, in any order of evaluation."""

import math
from dataclasses import dataclass

import numpy as np

from gpucts_reference.formats import Format
from gpucts_reference.interval import Interval
from gpucts_reference.segment_reduce.geometry import Array, Segments
from gpucts_reference.segment_reduce.sums import WEAK, rounded, roundoff, wide_type

LOG_SLACK = 1e-5
"""More than the rounding error of any sum of logarithms here."""


@dataclass(frozen=True)
class Products:
    """Products of any size, with what is needed to bound each partial product. One factor can be taken out.

    The finite, non-zero factors multiply to ±`mantissa` * 2 ** tallies["exponent"]. The tallies add up:
    `zeros`, `infinities`, `nans` and `negatives` count such factors, `scalings` those other than ±1, and
    `odd` those other than powers of two. `rise` and `fall` are log2 of the product of the factors above and
    below 1, and `bits` of the product of their odd parts.
    """

    mantissa: Array
    tallies: dict[str, Array]

    @classmethod
    def of(cls, factors: Array, fmt: Format) -> "Products":
        """Makes each factor a product of its own."""
        size = np.where(np.isfinite(factors) & (factors != 0), np.abs(factors), 1)
        log = np.log2(size)
        # These exponents keep the product of any run of neighbouring mantissas between 1/2 and 2.
        exponent = np.diff(np.rint(np.cumsum(log)), prepend=0).astype(np.int32)
        digits = (np.frexp(size)[0] * 2.0**53).astype(np.int64)
        bits = np.log2(digits / (digits & -digits))
        tallies = {
            "exponent": exponent,
            "zeros": factors == 0,
            "infinities": np.isinf(factors),
            "nans": np.isnan(factors),
            "negatives": factors < 0,
            "scalings": size != 1,
            "odd": bits > 0,
            "rise": np.maximum(log, 0),
            "fall": np.minimum(log, 0),
            "bits": bits,
        }
        return cls(np.ldexp(size, -exponent).astype(wide_type(fmt), copy=False), tallies)

    def per_segment(self, segments: Segments) -> "Products":
        tallies = {
            name: segments.add(tally, np.promote_types(tally.dtype, np.int32))
            for name, tally in self.tallies.items()
        }
        return type(self)(segments.reduce(np.multiply, self.mantissa, 1, self.mantissa.dtype), tallies)

    def times(self, other: "Products") -> "Products":
        tallies = {name: tally + other.tallies[name] for name, tally in self.tallies.items()}
        return type(self)(self.mantissa * other.mantissa, tallies)

    def without(self, segments: Segments, factors: "Products") -> "Products":
        """Returns, for each factor, the product of the others in its segment."""
        tallies = {
            name: segments.spread(tally) - factors.tallies[name] for name, tally in self.tallies.items()
        }
        return type(self)(segments.spread(self.mantissa) / factors.mantissa, tallies)

    def roundings(self, working: Format) -> Array:
        """Returns how many multiplications can round, not counting underflow."""
        exact = self.tallies["bits"] < working.precision - LOG_SLACK
        return np.where(exact, 0, self.tallies["odd"] - 1)

    def leaves_range(self, working: Format, roundings: Array) -> tuple[Array, Array]:
        """Returns where some order of evaluation may overflow, and where one may underflow."""
        drift = LOG_SLACK + 2 * roundoff(working) * roundings
        several = self.tallies["scalings"] > 1
        overflows = self.tallies["rise"] + drift > math.log2(working.largest)
        underflows = self.tallies["fall"] - drift < math.log2(working.smallest_normal)
        return several & overflows, several & underflows

    def allowed(self, fmt: Format, working: Format, roundings: Array) -> Interval:
        tally, one = self.tallies, self.mantissa.dtype.type(1)
        overflows, underflows = self.leaves_range(working, roundings)
        drift = roundings * roundoff(working)
        growth = np.expm1(np.minimum(drift, 700))

        # An underflow errs by less than the smallest subnormal, which the other factors then magnify.
        lost = excess = np.zeros(drift.shape)
        if underflows.any():
            log_error = np.log2(tally["scalings"] - 1.0) + math.log2(working.smallest_subnormal) + 2 * drift
            lost = np.where(underflows, np.exp2(log_error - tally["fall"]), 0)
            excess = np.where(underflows, np.exp2(log_error + tally["rise"]), 0)

        def size(factor: Array | int) -> Array:
            return np.asarray(np.ldexp((self.mantissa * factor).astype(np.float64), tally["exponent"]))

        value = size(1)
        least = size(one - np.minimum(drift + lost, 1))
        most = np.where(overflows, np.inf, size(one + growth) + excess)
        zero, infinite, undefined = tally["zeros"] > 0, tally["infinities"] > 0, tally["nans"] > 0
        nan = undefined | ((infinite | overflows) & (zero | (drift + lost >= 1) & underflows))
        undefined |= zero & infinite
        special, is_special = (
            np.where(undefined, np.nan, np.where(zero, 0, np.inf)),
            undefined | zero | infinite,
        )
        value, least, most = (np.where(is_special, special, bound) for bound in (value, least, most))
        least, most = rounded(least, working, fmt), rounded(most, working, fmt)

        weak = most - least > WEAK * least + fmt.smallest_normal
        negative = tally["negatives"] & 1 == 1
        low, high = np.where(negative, -most, least), np.where(negative, -least, most)
        return Interval(np.where(negative, -value, value), low, high, nan, weak)
