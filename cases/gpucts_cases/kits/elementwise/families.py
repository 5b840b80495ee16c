"""Families of test points.

NumPy expands each from a seed, and the points are rounded to the dtype under test.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from gpucts_cases.kits.elementwise.operator import Domain, Family, Operator
from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats


def log_uniform(rng: Generator, count: int, low: ArrayLike, high: ArrayLike) -> Floats:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def random_signs(rng: Generator, count: int) -> Floats:
    return rng.integers(2, size=count) * 2.0 - 1


def near(rng: Generator, values: ArrayLike, count: int, fmt: Format) -> Floats:
    """Returns numbers equal to `values`, one or two ulps from them, or up to 5% away."""
    steps = rng.integers(-2, 3, count) * fmt.eps
    away = random_signs(rng, count) * log_uniform(rng, count, fmt.eps, 0.05)
    return np.asarray(np.asarray(values) * (1 + np.where(rng.random(count) < 0.4, steps, away)))


def _with_magnitudes(rng: Generator, count: int, domain: Domain, least: float, most: float) -> Floats:
    """Draws magnitudes from `least` to `most`, with whichever signs the domain allows.

    They are measured from the domain's end that is nearest to zero.
    """
    signs = random_signs(rng, count) if domain.low < 0 < domain.high else np.sign(domain.low + domain.high)
    near_end, far_end = max(domain.low, -domain.high, 0), np.where(signs > 0, domain.high, -domain.low)
    return np.asarray(
        signs * (near_end + log_uniform(rng, count, least, np.minimum(most, far_end - near_end)))
    )


def _moderate(rng: Generator, count: int, fmt: Format, domain: Domain) -> Floats:
    return _with_magnitudes(rng, count, domain, 0.01, 30)


def _whole_range(rng: Generator, count: int, fmt: Format, domain: Domain) -> Floats:
    return _with_magnitudes(rng, count, domain, fmt.smallest_subnormal, fmt.largest)


def _round_numbers(rng: Generator, count: int, fmt: Format, domain: Domain) -> Floats:
    """Draws integers, half-integers and their neighbours, where a kernel may have a shortcut or a pole."""
    halves = np.rint(2 * _with_magnitudes(rng, count, domain, 0.25, 1000)) / 2
    return np.where(rng.random(count) < 0.5, halves, near(rng, halves, count, fmt))


def _seams(rng: Generator, count: int, fmt: Format, domain: Domain) -> Floats:
    """Draws points close to the domain's branch points."""
    point = rng.choice(domain.branch_points or [0], count)
    tiny = random_signs(rng, count) * log_uniform(rng, count, fmt.smallest_subnormal, 0.05)
    return np.where(point == 0, tiny, near(rng, point, count, fmt))


def _of_domains(
    draw: Callable[..., Floats], domains: Mapping[str, Domain], rng: Generator, count: int, fmt: Format
) -> list[Floats]:
    """Draws one argument of each point with `draw`. Each other argument is moderate half of the time."""
    chosen = rng.integers(len(domains), size=count)
    columns = []
    for place, domain in enumerate(domains.values()):
        drawn = (chosen == place) | (rng.random(count) < 0.5)
        column = np.where(drawn, draw(rng, count, fmt, domain), _moderate(rng, count, fmt, domain))
        columns.append(column.clip(domain.low, domain.high))
    return columns


def special_values(operator: Operator, fmt: Format) -> Floats:
    """Returns the format's special values, the operator's branch points and a few plain numbers."""
    branch_points = {point for domain in operator.domains.values() for point in domain.branch_points}
    others = ({0.5, 2, -0.5, -2.5} | branch_points) - set(fmt.specials)
    return np.array([*fmt.specials, *sorted(others)])


def _specials(operator: Operator, rng: Generator, count: int, fmt: Format) -> Floats:
    """Draws ordinary points, and puts a special value in one argument or in all of them."""
    plain = np.array(of(operator)[operator.everyday[-1]](rng, count, fmt))
    which = rng.integers(len(plain) + 1, size=count)
    is_special = (which == np.arange(len(plain))[:, None]) | (which == len(plain))
    return np.where(is_special, rng.choice(special_values(operator, fmt), plain.shape), plain)


def of(operator: Operator) -> dict[str, Family]:
    """Returns the operator's families by name: its own or the default ones, and "specials"."""
    draws = {
        "moderate": _moderate,
        "seams": _seams,
        "round_numbers": _round_numbers,
        "whole_range": _whole_range,
    }
    default = {name: partial(_of_domains, draw, operator.domains) for name, draw in draws.items()}
    return {**(operator.families or default), "specials": partial(_specials, operator)}


def sample(operator: Operator, names: Sequence[str], count: int, fmt: Format, rng: Generator) -> Floats:
    """Draws `count` points from the named families, as one row for each argument.

    They are shuffled, so that the threads of a warp take different branches.
    """
    per_family, families = math.ceil(count / len(names)), of(operator)
    with np.errstate(all="ignore"):
        rows = np.concatenate([families[name](rng, per_family, fmt) for name in names], axis=1)
    return fmt.round(rows[:, rng.permutation(rows.shape[1])[:count]])
