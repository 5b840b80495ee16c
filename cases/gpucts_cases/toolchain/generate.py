"""Generates the inputs of each kind of kernel. Small domains are covered exhaustively."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from hypothesis import strategies as st
from numpy.typing import ArrayLike

from gpucts.host import Call
from gpucts_cases.toolchain.calls import DOMAINS
from gpucts_cases.toolchain.judge import value_of
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.interval import Floats

POINTS = 16383
"""It is not a multiple of the block size, so the last block is partly idle."""
Rng = np.random.Generator


def _call(kernel: str, dtype: str, *columns: ArrayLike) -> Call:
    rounded = (FORMATS[dtype].round(column).tolist() for column in columns)
    return {"kernel": kernel, "dtype": dtype} | dict(zip("xy", rounded, strict=False))


def whole_domain(construct: str, dtype: str) -> Call:
    return _call(construct, dtype, *zip(*itertools.product(*DOMAINS[construct]), strict=True))


def every_16_bit_value(conversion: str) -> Iterator[Call]:
    """Yields every 16-bit value. For narrowing, also each rounding tie and its two float32 neighbours."""
    direction, dtype = conversion.split("_")
    if direction == "from":
        yield _call(conversion, "float32", np.arange(2**16))
        return
    values = value_of(np.arange(2**16), dtype)
    steps = np.append(np.unique(np.abs(values[np.isfinite(values)])), 2 * 2.0 ** FORMATS[dtype].max_exponent)
    ties = np.outer([1, -1], (steps[:-1] + steps[1:]) / 2).ravel().astype(np.float32)
    for x in (values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf) * ties)):
        yield _call(conversion, "float32", x)


def _signs(rng: Rng) -> Floats:
    return rng.choice([-1.0, 1.0], POINTS)


def _any_size(rng: Rng, fmt: Format) -> Floats:
    exponents = rng.integers(1 - fmt.max_exponent - fmt.precision, fmt.max_exponent + 1, POINTS)
    return np.ldexp(rng.uniform(1, 2, POINTS) * _signs(rng), exponents)


def _small(rng: Rng, fmt: Format) -> Floats:
    return 2 ** rng.uniform(-fmt.precision - 4, 0, POINTS) * _signs(rng)


DISTRIBUTIONS: dict[str, Callable[[Rng, Format], Floats]] = {
    "moderate": lambda rng, fmt: rng.uniform(-8, 30, POINTS),  # all of erfc's range
    "any_size": _any_size,
    "near_zero": _small,
    "near_integers": lambda rng, fmt: rng.choice([-1, 1, 2], POINTS) + _small(rng, fmt),  # zeros and poles
    "range_of_exp": lambda rng, fmt: rng.uniform(-1.25, 1.05, POINTS) * np.log(fmt.largest),
}


def points(kernel: str, dtype: str, distribution: str, seed: int) -> Call:
    rng, fmt = np.random.default_rng(seed), FORMATS[dtype]
    x = fmt.round(DISTRIBUTIONS[distribution](rng, fmt)).astype(np.float64)
    if kernel != "pow":
        # For these three, negative arguments are left to the special values.
        return _call(kernel, dtype, np.abs(x) if kernel in ("log", "sqrt", "lgamma") else x)
    with np.errstate(all="ignore"):
        # Exponents that spread the results over the whole range, and the small ones of everyday use.
        y = DISTRIBUTIONS["range_of_exp"](rng, fmt) / np.log(np.abs(x))
        y = np.where(rng.random(POINTS) < 0.75, y, rng.integers(-8, 9, POINTS) / 2)
        return _call(kernel, dtype, x, np.where(x < 0, np.rint(y), y))


def special_values(kernel: str, dtype: str) -> Call:
    values = [*FORMATS[dtype].specials, 0.5, -0.5, 2, -2, 3, -3]
    return _call(
        kernel, dtype, *zip(*itertools.product(values, repeat=2 if kernel == "pow" else 1), strict=True)
    )


def random_points(kernel: str, dtype: str) -> st.SearchStrategy[Call]:
    return st.builds(
        points, st.just(kernel), st.just(dtype), st.sampled_from([*DISTRIBUTIONS]), st.integers(0, 2**32)
    )
