"""The math functions behind igamma, within the errors that each vendor documents for its device library.

Values come from the host C library's `long double` functions, which have at least 11 bits to spare.
"""

import ctypes

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats, Interval

Wide = NDArray[np.longdouble]

_OCML = {"exp": 3, "expm1": 3, "log": 3, "log1p": 2, "pow": 16, "sqrt": 3, "erfc": 16}
ULPS = {
    # CUDA C++ Programming Guide, "Mathematical Functions": the distance from the correctly rounded result.
    "cuda": {
        "float32": {"exp": 2, "expm1": 1, "log": 1, "log1p": 1, "pow": 4, "sqrt": 0, "erfc": 4, "lgamma": 6},
        "float64": {"exp": 1, "expm1": 1, "log": 1, "log1p": 1, "pow": 2, "sqrt": 0, "erfc": 5, "lgamma": 4},
    },
    # OCML User Guide. The HIP manual's smaller figures are only measurements, over narrow ranges.
    "rocm": {"float32": _OCML | {"lgamma": 6}, "float64": _OCML | {"lgamma": 4}},
}

OWN_ERROR = 2.0**-58
"""A bound on the relative error of `evaluate`: 32 units in the last of 64 places."""


class _LongDouble(ctypes.c_longdouble):
    """ctypes rounds a result to a Python float unless its type is a subclass."""


def evaluate(name: str, *arguments: ArrayLike) -> Wide:
    """Applies the C library's long double function `name` to each element of these one-dimensional arrays."""
    function = ctypes.CDLL("libm.so.6")[f"{name}l"]
    function.argtypes, function.restype = [ctypes.c_longdouble] * len(arguments), _LongDouble
    columns = (np.asarray(argument).tolist() for argument in arguments)
    return np.frombuffer(b"".join(map(function, *columns)), np.longdouble)


def allowed(name: str, backend: str, fmt: Format, *arguments: ArrayLike) -> Interval:
    """Returns the results in `fmt` that the vendor's documented error bound allows."""
    interval = within_ulps(evaluate(name, *arguments), ULPS[backend][fmt.name][name], fmt)
    if name != "lgamma":
        return interval
    unbounded = np.asarray(arguments[0]) < 0  # the vendors promise nothing near its negative zeros
    low, high = np.where(unbounded, -np.inf, interval.low), np.where(unbounded, np.inf, interval.high)
    return Interval(interval.value, low, high, interval.nan, unbounded)


def within_ulps(exact: Wide, ulps: int, fmt: Format) -> Interval:
    """Allows up to `ulps` units in the last place from the correctly rounded `exact`."""
    with np.errstate(all="ignore"):
        # Just below a power of two, the unit is the larger one that lies beyond it.
        size = np.maximum(np.abs(exact) * (1 + ulps * fmt.eps), fmt.smallest_normal)
        unit = np.ldexp(np.longdouble(1), np.frexp(size)[1] - fmt.precision)
        margin = np.where(np.isfinite(exact), (ulps + 0.5) * unit + np.abs(exact) * OWN_ERROR, 0)
        low, high = _at_least(exact - margin, fmt), -_at_least(-exact - margin, fmt)
        value = exact.astype(fmt.carrier).astype(np.float64)
    return Interval(value, low, high, np.isnan(value), np.zeros(value.shape, dtype=bool))


def _at_least(bound: Wide, fmt: Format) -> Floats:
    """Returns the smallest value of `fmt` that is not below `bound`. An overflow gives infinity."""
    nearest = bound.astype(fmt.carrier)
    too_low = (nearest < bound) & np.isfinite(nearest)
    return np.where(too_low, np.nextafter(nearest, fmt.carrier(np.inf)), nearest).astype(np.float64)
