"""The floating-point formats under test. NumPy has no bfloat16, so its values travel as float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Format:
    name: str
    precision: int
    """Bits of the significand, the hidden one included."""
    max_exponent: int
    carrier: type[np.floating[Any]]
    """The NumPy type that holds every value of this format."""

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.precision)

    @property
    def itemsize(self) -> int:
        return (self.precision + self.max_exponent.bit_length() + 1) // 8

    @property
    def largest(self) -> float:
        return (2 - self.eps) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.eps

    @property
    def accumulator(self) -> "Format":
        """The format in which arithmetic on this one is expected to be done."""
        return FORMATS["float32"] if self.precision < 24 else self

    @property
    def specials(self) -> tuple[float, ...]:
        """Zero, the smallest subnormal and normal, one, the largest number and infinity, in both signs, and
        NaN.
        """
        sizes = (0.0, self.smallest_subnormal, self.smallest_normal, 1.0, self.largest, np.inf)
        return (*sizes, *(-size for size in sizes), np.nan)

    def round(self, values: ArrayLike) -> NDArray[Any]:
        """Rounds to this format, to nearest with ties to even. The result has the `carrier` type."""
        wide = np.asarray(values, dtype=np.float64)
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            if self.name == "bfloat16":
                last_place = np.maximum(np.frexp(wide)[1], 2 - self.max_exponent) - self.precision
                wide = np.asarray(np.ldexp(np.rint(np.ldexp(wide, -last_place)), last_place))
            return wide.astype(self.carrier)


FORMATS = {
    "float16": Format("float16", 11, 15, np.float16),
    "bfloat16": Format("bfloat16", 8, 127, np.float32),
    "float32": Format("float32", 24, 127, np.float32),
    "float64": Format("float64", 53, 1023, np.float64),
}
