"""Families of points. Each is expanded by NumPy from a seed, and rounded to the format under test."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from gpucts_cases.kits.elementwise.operator import Domain, Family, Operator
from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats


def spread(rng: Generator, count: int, low: ArrayLike, high: ArrayLike) -> Floats:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def sign(rng: Generator, count: int) -> Floats:
    return rng.integers(2, size=count) * 2.0 - 1


def near(rng: Generator, values: ArrayLike, count: int, number: Format) -> Floats:
    """On the value, a step or two from it, or up to a few percent away."""
    steps = rng.integers(-2, 3, count) * number.eps
    away = sign(rng, count) * spread(rng, count, number.eps, 0.05)
    return np.asarray(np.asarray(values) * (1 + np.where(rng.random(count) < 0.4, steps, away)))


def _sized(rng: Generator, count: int, domain: Domain, least: float, most: float) -> Floats:
    """Magnitudes between these two, of either sign, as far as the domain has them."""
    signs = sign(rng, count) if domain.low < 0 < domain.high else np.sign(domain.low + domain.high)
    near_end, far_end = max(domain.low, -domain.high, 0), np.where(signs > 0, domain.high, -domain.low)
    return np.asarray(signs * (near_end + spread(rng, count, least, np.minimum(most, far_end - near_end))))


def _moderate(rng: Generator, count: int, number: Format, domain: Domain) -> Floats:
    return _sized(rng, count, domain, 0.01, 30)


def _whole_range(rng: Generator, count: int, number: Format, domain: Domain) -> Floats:
    return _sized(rng, count, domain, number.smallest_subnormal, number.largest)


def _round_numbers(rng: Generator, count: int, number: Format, domain: Domain) -> Floats:
    """Whole and half numbers, for which a kernel may have a shortcut or a pole, and their neighbours."""
    halves = np.rint(2 * _sized(rng, count, domain, 0.25, 1000)) / 2
    return np.where(rng.random(count) < 0.5, halves, near(rng, halves, count, number))


def _seams(rng: Generator, count: int, number: Format, domain: Domain) -> Floats:
    point = rng.choice(domain.branch_points or [0], count)
    tiny = sign(rng, count) * spread(rng, count, number.smallest_subnormal, 0.05)
    return np.where(point == 0, tiny, near(rng, point, count, number))


def _of_domains(
    draw: Callable[..., Floats], domains: Mapping[str, Domain], rng: Generator, count: int, number: Format
) -> list[Floats]:
    """One argument of each point comes from `draw`, and each of the others as likely as not."""
    chosen = rng.integers(len(domains), size=count)
    columns = []
    for place, domain in enumerate(domains.values()):
        drawn = (chosen == place) | (rng.random(count) < 0.5)
        column = np.where(drawn, draw(rng, count, number, domain), _moderate(rng, count, number, domain))
        columns.append(column.clip(domain.low, domain.high))
    return columns


def special_values(operator: Operator, number: Format) -> Floats:
    branch_points = {point for domain in operator.domains.values() for point in domain.branch_points}
    return np.array([*number.specials, *sorted(({0.5, 2, -0.5, -2.5} | branch_points) - {*number.specials})])


def _specials(operator: Operator, rng: Generator, count: int, number: Format) -> Floats:
    """A special value in one argument or all."""
    plain = np.array(of(operator)[operator.everyday[-1]](rng, count, number))
    which = rng.integers(len(plain) + 1, size=count)
    odd = (which == np.arange(len(plain))[:, None]) | (which == len(plain))
    return np.where(odd, rng.choice(special_values(operator, number), plain.shape), plain)


def of(operator: Operator) -> dict[str, Family]:
    draws = (_moderate, _seams, _round_numbers, _whole_range)
    derived = {draw.__name__[1:]: partial(_of_domains, draw, operator.domains) for draw in draws}
    return {**(operator.families or derived), "specials": partial(_specials, operator)}


def sample(operator: Operator, names: Sequence[str], count: int, number: Format, rng: Generator) -> Floats:
    """A row for each argument. Shuffled, so that neighbouring lanes take different branches."""
    each, families = -(-count // len(names)), of(operator)
    with np.errstate(all="ignore"):
        rows = np.concatenate([families[name](rng, each, number) for name in names], axis=1)
    return number.round(rows[:, rng.permutation(rows.shape[1])[:count]])
