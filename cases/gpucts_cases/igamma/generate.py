"""Families of points (a, x), and the calls for laws and finite differences."""

import numpy as np
from numpy.random import Generator, default_rng

from gpucts.host import Call
from gpucts_cases.kits.elementwise import families
from gpucts_cases.kits.elementwise.families import near, sign, spread
from gpucts_cases.kits.elementwise.generate import at_points, forward
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.interval import Floats

Points = tuple[Floats, Floats]


def _sharp_limit(number: Format) -> float:
    """The a up to which a point near the peak is judged to better than a percent."""
    return min(1e5 if number.precision < 53 else 1e15, number.largest / 2)


def _depth(number: Format) -> float:
    """How many powers of e lie between 1 and a little beyond underflow."""
    return float(-1.05 * np.log(number.smallest_subnormal))


def _x_at_depth(a: Floats, depth: Floats, side: Floats) -> Floats:
    """Roughly the x, on the given side of a, at which the tail is e^-depth."""
    excess = depth / a
    above = 1 + excess + np.log1p(excess + np.sqrt(2 * excess))
    below = np.exp(-excess + np.expm1(-excess - np.sqrt(2 * excess)))
    return a * np.where(side > 0, above, below)


def moderate(rng: Generator, count: int, number: Format) -> Points:
    return spread(rng, count, 0.01, 30), spread(rng, count, 0.01, 30)


def peak(rng: Generator, count: int, number: Format) -> Points:
    """Within a few deviations of x = a; half of them where the kernel has most branches."""
    a = spread(rng, count, 1, np.where(rng.random(count) < 0.5, 1000, _sharp_limit(number) * 100))
    return a, a * np.exp(rng.uniform(-7, 7, count) / np.sqrt(a + 3))


def tails(rng: Generator, count: int, number: Format) -> Points:
    a = spread(rng, count, 0.5, np.where(rng.random(count) < 0.6, 3000, _sharp_limit(number)))
    return a, _x_at_depth(a, rng.uniform(0, _depth(number), count), sign(rng, count))


def small_a(rng: Generator, count: int, number: Format) -> Points:
    least = np.where(
        rng.random(count) < 0.5, max(number.eps**2, number.smallest_normal), number.smallest_subnormal
    )
    return spread(rng, count, least, 0.1), spread(rng, count, 1e-3, _depth(number))


def small_x(rng: Generator, count: int, number: Format) -> Points:
    x = spread(rng, count, number.smallest_subnormal, 0.01)
    return spread(rng, count, 1e-3, _depth(number)) / -np.log(x), x


def whole_range(rng: Generator, count: int, number: Format) -> Points:
    """Any exponents; a quarter of the points have both arguments of one size."""
    a, x = (spread(rng, count, number.smallest_subnormal, number.largest) for _ in range(2))
    return a, np.where(rng.random(count) < 0.25, a * np.exp(rng.normal(size=count)), x)


def round_numbers(rng: Generator, count: int, number: Format) -> Points:
    """Whole and half numbers and powers of two, for which a kernel may have a shortcut."""
    halves = np.ceil(spread(rng, count, 0.5, 1000)) / 2
    a = np.where(rng.random(count) < 0.8, halves, 2.0 ** rng.integers(-12, 34, count))
    x = a * np.exp(rng.normal(size=count) * 2 / np.sqrt(a + 1))
    return a, np.choose(rng.integers(4, size=count), [x, np.rint(x), a, np.abs(a - 1)])


def seams(rng: Generator, count: int, number: Format) -> Points:
    """Both sides of every line on which the kernel changes its method."""
    side = sign(rng, count)
    middle, large = spread(rng, count, 1, 1000), spread(rng, count, 200, _sharp_limit(number))
    small, low_x = spread(rng, count, 0.01, 20), spread(rng, count, 1e-4, 1.1)
    step = near(rng, rng.choice([20.0, 200.0], count), count, number)
    lines = [
        (step, step * (1 + rng.uniform(-0.5, 0.5, count))),
        (middle, middle * (1 + side * rng.choice([0.3, 0.4], count))),
        (large, large + side * 4.5 * np.sqrt(large)),
        (small, rng.choice([0.5, 1.0, 1.1], count)),
        (np.where(side > 0, small, large),) * 2,
        (np.where(low_x > 0.5, 1.1 * low_x, -0.4 / np.log(low_x)), low_x),
        (rng.uniform(140, 330, count), np.full(count, 200.0)),
    ]
    line = rng.integers(len(lines), size=count)
    a, x = (np.choose(line, [pair[i] for pair in lines]) for i in range(2))
    return a, near(rng, x, count, number)


FAMILIES = {
    f.__name__: f for f in (moderate, peak, tails, seams, small_a, small_x, round_numbers, whole_range)
}


@np.errstate(all="ignore")
def for_law(operator: Operator, law: str, dtype: str, seed: int) -> Call:
    number, rng = FORMATS[dtype], default_rng(seed)
    a, x = families.sample(operator, [*families.of(operator)], 4000, number, rng).astype(np.float64)
    columns = [(a, x)]
    if law == "monotone":
        factor, in_x = 1 + number.eps ** rng.uniform(0, 1, a.size), rng.random(a.size) < 0.5
        columns.append((np.where(in_x, a, a / factor), np.where(in_x, x * factor, x)))
    if law == "recurrence":
        # Both a and a + 1 must be numbers of the format.
        above = number.round(np.fmin(np.abs(a) + 1, 1 / number.eps)).astype(np.float64)
        columns = [(above, x), (above - 1, x)]
    return forward(operator, dtype, *np.transpose(columns, (1, 2, 0))) | {"law": law}


def for_differences(operator: Operator, seed: int) -> Call:
    names = ("moderate", "peak", "tails", "seams")
    a, x = families.sample(operator, names, 2000, FORMATS["float64"], default_rng(seed))
    # A small share of the distance over which the density changes, in few bits so that x ± h is exact.
    x = np.clip(x, 1e-30, None).astype(np.float32).astype(np.float64)
    step = 2.0 ** np.floor(np.log2(x / (1 + np.abs(a - x) + np.sqrt(a))) - 10)
    return at_points(
        operator, "float64", np.stack([a] * 3, 1), x[:, None] + step[:, None] * [-1, 0, 1], seed=seed
    )
