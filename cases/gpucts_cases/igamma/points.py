"""Families of points (a, x). Each is expanded by NumPy from a seed, and rounded to the format under test."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats

Points = tuple[Floats, Floats]
Family = Callable[[Generator, int, Format], Points]


def _spread(rng: Generator, count: int, low: ArrayLike, high: ArrayLike) -> Floats:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def _sign(rng: Generator, count: int) -> Floats:
    return rng.integers(2, size=count) * 2.0 - 1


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
    return _spread(rng, count, 0.01, 30), _spread(rng, count, 0.01, 30)


def peak(rng: Generator, count: int, number: Format) -> Points:
    """Within a few deviations of x = a; half of them where the kernel has most branches."""
    a = _spread(rng, count, 1, np.where(rng.random(count) < 0.5, 1000, _sharp_limit(number) * 100))
    return a, a * np.exp(rng.uniform(-7, 7, count) / np.sqrt(a + 3))


def tails(rng: Generator, count: int, number: Format) -> Points:
    a = _spread(rng, count, 0.5, np.where(rng.random(count) < 0.6, 3000, _sharp_limit(number)))
    return a, _x_at_depth(a, rng.uniform(0, _depth(number), count), _sign(rng, count))


def small_a(rng: Generator, count: int, number: Format) -> Points:
    least = np.where(
        rng.random(count) < 0.5, max(number.eps**2, number.smallest_normal), number.smallest_subnormal
    )
    return _spread(rng, count, least, 0.1), _spread(rng, count, 1e-3, _depth(number))


def small_x(rng: Generator, count: int, number: Format) -> Points:
    x = _spread(rng, count, number.smallest_subnormal, 0.01)
    return _spread(rng, count, 1e-3, _depth(number)) / -np.log(x), x


def whole_range(rng: Generator, count: int, number: Format) -> Points:
    """Any exponents; a quarter of the points have both arguments of one size."""
    a, x = (_spread(rng, count, number.smallest_subnormal, number.largest) for _ in range(2))
    return a, np.where(rng.random(count) < 0.25, a * np.exp(rng.normal(size=count)), x)


def round_numbers(rng: Generator, count: int, number: Format) -> Points:
    """Whole and half numbers and powers of two, for which a kernel may have a shortcut."""
    halves = np.ceil(_spread(rng, count, 0.5, 1000)) / 2
    a = np.where(rng.random(count) < 0.8, halves, 2.0 ** rng.integers(-12, 34, count))
    x = a * np.exp(rng.normal(size=count) * 2 / np.sqrt(a + 1))
    return a, np.choose(rng.integers(4, size=count), [x, np.rint(x), a, np.abs(a - 1)])


def _near(rng: Generator, values: ArrayLike, count: int, number: Format) -> Floats:
    """On the value, a step or two from it, or up to a few percent away."""
    steps = rng.integers(-2, 3, count) * number.eps
    away = _sign(rng, count) * _spread(rng, count, number.eps, 0.05)
    return np.asarray(np.asarray(values) * (1 + np.where(rng.random(count) < 0.4, steps, away)))


def seams(rng: Generator, count: int, number: Format) -> Points:
    """Both sides of every line on which the kernel changes its method."""
    side = _sign(rng, count)
    middle, large = _spread(rng, count, 1, 1000), _spread(rng, count, 200, _sharp_limit(number))
    small, low_x = _spread(rng, count, 0.01, 20), _spread(rng, count, 1e-4, 1.1)
    step = _near(rng, rng.choice([20.0, 200.0], count), count, number)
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
    return a, _near(rng, x, count, number)


def special_values(number: Format) -> Floats:
    return np.array([*number.specials, 0.5, 2, 20, 200, -0.5, -2.5])


def specials(rng: Generator, count: int, number: Format) -> Points:
    """A special value in one argument or both."""
    a, x = peak(rng, count, number)
    which = rng.integers(3, size=count)
    odd_a, odd_x = rng.choice(special_values(number), (2, count))
    return np.where(which == 0, a, odd_a), np.where(which == 1, x, odd_x)


FAMILIES: dict[str, Family] = {
    family.__name__: family
    for family in (moderate, peak, tails, seams, small_a, small_x, round_numbers, whole_range, specials)
}


def sample(families: Sequence[str], count: int, number: Format, rng: Generator) -> Points:
    """`count` points from these families, shuffled so that neighbouring lanes take different branches."""
    each = -(-count // len(families))
    with np.errstate(all="ignore"):
        both = np.concatenate([FAMILIES[name](rng, each, number) for name in families], axis=1)
    a, x = number.round(both[:, rng.permutation(both.shape[1])[:count]])
    return a, x
