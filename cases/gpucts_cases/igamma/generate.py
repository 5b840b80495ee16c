"""Families of points (a, x), and the calls for laws and finite differences."""

import numpy as np
from numpy.random import Generator, default_rng

from gpucts.host import Call
from gpucts_cases.kits.elementwise import families
from gpucts_cases.kits.elementwise.families import log_uniform, near, random_signs
from gpucts_cases.kits.elementwise.generate import at_points, forward
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.interval import Floats

Points = tuple[Floats, Floats]


def _largest_well_conditioned_a(fmt: Format) -> float:
    """Returns the a up to which the tolerance near the peak is below one percent."""
    return min(1e5 if fmt.precision < 53 else 1e15, fmt.largest / 2)


def _underflow_depth(fmt: Format) -> float:
    """Returns a d for which e^-d lies a little below the smallest subnormal."""
    return float(-1.05 * np.log(fmt.smallest_subnormal))


def _x_at_depth(a: Floats, depth: Floats, side: Floats) -> Floats:
    """Returns roughly the x, on the given side of a, at which the tail is e^-depth."""
    excess = depth / a
    above = 1 + excess + np.log1p(excess + np.sqrt(2 * excess))
    below = np.exp(-excess + np.expm1(-excess - np.sqrt(2 * excess)))
    return a * np.where(side > 0, above, below)


def moderate(rng: Generator, count: int, fmt: Format) -> Points:
    return log_uniform(rng, count, 0.01, 30), log_uniform(rng, count, 0.01, 30)


def peak(rng: Generator, count: int, fmt: Format) -> Points:
    """Draws x within a few standard deviations of a.

    Half of the a are below 1000, where most branches are.
    """
    a = log_uniform(
        rng, count, 1, np.where(rng.random(count) < 0.5, 1000, _largest_well_conditioned_a(fmt) * 100)
    )
    return a, a * np.exp(rng.uniform(-7, 7, count) / np.sqrt(a + 3))


def tails(rng: Generator, count: int, fmt: Format) -> Points:
    a = log_uniform(
        rng, count, 0.5, np.where(rng.random(count) < 0.6, 3000, _largest_well_conditioned_a(fmt))
    )
    return a, _x_at_depth(a, rng.uniform(0, _underflow_depth(fmt), count), random_signs(rng, count))


def small_a(rng: Generator, count: int, fmt: Format) -> Points:
    least = np.where(rng.random(count) < 0.5, max(fmt.eps**2, fmt.smallest_normal), fmt.smallest_subnormal)
    return log_uniform(rng, count, least, 0.1), log_uniform(rng, count, 1e-3, _underflow_depth(fmt))


def small_x(rng: Generator, count: int, fmt: Format) -> Points:
    x = log_uniform(rng, count, fmt.smallest_subnormal, 0.01)
    return log_uniform(rng, count, 1e-3, _underflow_depth(fmt)) / -np.log(x), x


def whole_range(rng: Generator, count: int, fmt: Format) -> Points:
    """Draws arguments of any magnitude. In a quarter of the points, a and x are of similar size."""
    a, x = (log_uniform(rng, count, fmt.smallest_subnormal, fmt.largest) for _ in range(2))
    return a, np.where(rng.random(count) < 0.25, a * np.exp(rng.normal(size=count)), x)


def round_numbers(rng: Generator, count: int, fmt: Format) -> Points:
    """Draws integers, half-integers and powers of two, for which a kernel may have a shortcut."""
    halves = np.ceil(log_uniform(rng, count, 0.5, 1000)) / 2
    a = np.where(rng.random(count) < 0.8, halves, 2.0 ** rng.integers(-12, 34, count))
    x = a * np.exp(rng.normal(size=count) * 2 / np.sqrt(a + 1))
    return a, np.choose(rng.integers(4, size=count), [x, np.rint(x), a, np.abs(a - 1)])


def seams(rng: Generator, count: int, fmt: Format) -> Points:
    """Draws points on both sides of every boundary at which the kernel changes its method."""
    side = random_signs(rng, count)
    middle, large = (
        log_uniform(rng, count, 1, 1000),
        log_uniform(rng, count, 200, _largest_well_conditioned_a(fmt)),
    )
    small, low_x = log_uniform(rng, count, 0.01, 20), log_uniform(rng, count, 1e-4, 1.1)
    step = near(rng, rng.choice([20.0, 200.0], count), count, fmt)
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
    return a, near(rng, x, count, fmt)


FAMILIES = {
    f.__name__: f for f in (moderate, peak, tails, seams, small_a, small_x, round_numbers, whole_range)
}


@np.errstate(all="ignore")
def for_law(operator: Operator, law: str, dtype: str, seed: int) -> Call:
    """Returns a call in which each row holds the points that the law relates."""
    fmt, rng = FORMATS[dtype], default_rng(seed)
    a, x = families.sample(operator, [*families.of(operator)], 4000, fmt, rng).astype(np.float64)
    columns = [(a, x)]
    if law == "monotone":
        factor, in_x = 1 + fmt.eps ** rng.uniform(0, 1, a.size), rng.random(a.size) < 0.5
        columns.append((np.where(in_x, a, a / factor), np.where(in_x, x * factor, x)))
    if law == "recurrence":
        # Both a and a + 1 must be exactly representable.
        above = fmt.round(np.fmin(np.abs(a) + 1, 1 / fmt.eps)).astype(np.float64)
        columns = [(above, x), (above - 1, x)]
    return forward(operator, dtype, *np.transpose(columns, (1, 2, 0))) | {"law": law}


def for_differences(operator: Operator, seed: int) -> Call:
    """Returns a call in which each row holds the points x − h, x and x + h."""
    names = ("moderate", "peak", "tails", "seams")
    a, x = families.sample(operator, names, 2000, FORMATS["float64"], default_rng(seed))
    # h is small beside the distance over which the density changes. x has few bits, so that x ± h is exact.
    x = np.clip(x, 1e-30, None).astype(np.float32).astype(np.float64)
    step = 2.0 ** np.floor(np.log2(x / (1 + np.abs(a - x) + np.sqrt(a))) - 10)
    return at_points(
        operator, "float64", np.stack([a] * 3, 1), x[:, None] + step[:, None] * [-1, 0, 1], seed=seed
    )
