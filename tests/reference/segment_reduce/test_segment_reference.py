"""The reference against exact rational arithmetic, and against evaluation in random orders."""

import math
from fractions import Fraction

import numpy as np
import pytest

from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES, Reduction, offsets_of

each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
each_reduction = pytest.mark.parametrize("name", IDENTITIES)
F32 = FORMATS["float32"]


def one(name, values, fmt=F32, initial=None):
    return Reduction(name, fmt.round(values), np.array([0, len(values)]), fmt, initial)


def exact(name, terms, initial):
    start = [] if initial is None else [Fraction(initial)]
    if name == "mean":
        return sum(terms + start) / len(terms)
    return {"sum": sum, "prod": math.prod, "max": max, "min": min}[name](terms + start)


def exact_slope(name, terms, initial, place):
    if name == "prod":
        return exact(name, [Fraction(1), *terms[:place], *terms[place + 1 :]], initial)
    if name in ("max", "min"):
        return Fraction(terms[place] == exact(name, terms, initial), terms.count(terms[place]))
    return Fraction(1, len(terms) if name == "mean" else 1)


def assert_tight_around(allowed, right, scale, steps, fmt):
    """It holds the rounded right answer, is centred on it, and is no wider than the classical bound."""
    assert allowed.admits(fmt.round(float(right)))
    own_error = abs(Fraction(float(allowed.value)) - right)
    assert own_error <= steps * fmt.accumulator.eps * scale / 2048 + abs(right) * 2**-53
    width = 1.01 * steps * fmt.accumulator.eps * scale + 2 * fmt.eps * abs(right) + fmt.smallest_subnormal
    assert allowed.high - allowed.low <= width
    assert not allowed.nan


@each_format
@each_reduction
def test_values_and_gradients_match_rational_arithmetic(name, fmt):
    rng = np.random.default_rng(0)
    for trial in range(12):
        leading, inner = [(), (2,), (2, 1)][trial % 3], [(), (2,)][trial // 3 % 2]
        offsets = offsets_of(rng.integers(1, 5, (*leading, 2))) + rng.integers(0, 2)
        shape, initial = (*leading, offsets.max() + trial % 2, *inner), [None, -1.5][trial // 6]
        data = fmt.round(rng.normal(size=shape) if trial % 4 else rng.integers(-2, 3, shape))
        upstream = fmt.round(rng.normal(size=(*leading, 2, *inner)))
        reduction = Reduction(name, data, offsets, fmt, initial)
        forward, gradient = reduction.forward(), reduction.gradient(upstream)
        uncovered = np.ones(shape, bool)
        for at in np.ndindex(upstream.shape):
            row, (segment, *lane) = at[: len(leading)], at[len(leading) :]
            places = [(*row, j, *lane) for j in range(offsets[row][segment], offsets[row][segment + 1])]
            terms = [Fraction(float(data[place])) for place in places]
            scale = abs(exact(name, [abs(term) for term in terms], initial and abs(initial)))
            right = exact(name, terms, initial)
            assert_tight_around(forward[at], right, max(scale, abs(right)), len(terms) + 2, fmt)
            for j, place in enumerate(places):
                right = Fraction(float(upstream[at])) * exact_slope(name, terms, initial, j)
                assert_tight_around(gradient[place], right, abs(right), len(terms) + 3, fmt)
                uncovered[place] = False
        assert not gradient.low[uncovered].any()
        assert not gradient.high[uncovered].any()


@pytest.mark.parametrize("name", ["sum", "prod"])
def test_a_long_segment_matches_rational_arithmetic(name):
    fmt, values = FORMATS["float64"], np.exp(np.random.default_rng(1).normal(size=1500) / 4)
    right = exact(name, [Fraction(value) for value in values], None)
    assert_tight_around(one(name, values, fmt).forward()[0], right, right, 1500, fmt)


def in_random_order(operation, values, working, rng):
    """Each row reduced along a random tree, with every step rounded to `working`."""
    columns = list(np.asarray(values, np.float64).T)
    while len(columns) > 1:
        left, right = (columns.pop(rng.integers(len(columns))) for _ in range(2))
        columns.append(working.round(operation(left, right)).astype(np.float64))
    return columns[0]


def hard_values(fmt, shape, rng):
    """Rows that cancel, overflow and underflow, or only just do not."""
    reach = rng.choice([0, 1, fmt.max_exponent // 3, fmt.max_exponent + fmt.precision], (shape[0], 1))
    centre = rng.choice([0, 0, 0, fmt.max_exponent - 1, -fmt.max_exponent], (shape[0], 1))
    digits = np.where(rng.random((shape[0], 1)) < 0.3, rng.integers(-3, 4, shape), rng.normal(size=shape))
    values = np.ldexp(digits, centre + rng.integers(-reach, reach + 1, shape))
    return fmt.round(np.where(rng.random(shape) < 0.03, rng.choice(fmt.specials, shape), values))


@each_format
@pytest.mark.parametrize("name", ["sum", "mean", "prod"])
@np.errstate(all="ignore")
def test_every_order_of_evaluation_is_allowed(name, fmt):
    rng, operation = np.random.default_rng(2), np.multiply if name == "prod" else np.add
    for length in (1, 2, 3, 5, 12):
        data, upstream = hard_values(fmt, (3000, length), rng), hard_values(fmt, (3000, 1), rng)
        reduction = Reduction(name, data.ravel(), np.arange(3001) * length, fmt)
        for working in {fmt, fmt.accumulator}:
            forward, gradient = reduction.forward(working), reduction.gradient(upstream[:, 0], working)
            for _ in range(5):
                got = in_random_order(operation, data, working, rng)
                got = working.round(got / length) if name == "mean" else got
                assert forward.admits(fmt.round(got)).all()
                if name == "prod":
                    got = in_random_order(operation, np.hstack([upstream, data[:, 1:]]), working, rng)
                    assert gradient[::length].admits(fmt.round(got)).all()


@pytest.mark.parametrize(
    ("name", "values", "dtype", "right"),
    [
        ("sum", [1] * 4096, "bfloat16", 4096),
        ("sum", [3, -2] * 50_000, "float32", 50_000),
        ("sum", [3e38, 3e38], "float32", np.inf),
        ("sum", [5e-324, 5e-324], "float64", 1e-323),
        ("mean", [1] * 70_000, "float16", 1),
        ("prod", [2, -0.5] * 50 + [3, 5], "float32", 15),
        ("prod", [np.inf, -2], "float64", -np.inf),
        ("max", [-np.inf, -0.0], "float16", 0),
    ],
)
def test_exact_arithmetic_allows_one_answer(name, values, dtype, right):
    allowed = one(name, values, FORMATS[dtype]).forward()
    assert (allowed.low[0], allowed.high[0], allowed.nan[0], allowed.weak[0]) == (right, right, False, False)


@pytest.mark.parametrize(
    ("name", "values", "upstream", "right"),
    [
        ("max", [2, 2], -1, [-0.5, -0.5]),
        ("min", [np.nan, 1, np.nan], 1, [0.5, 0, 0.5]),
        ("prod", [1e-30, 1e-30], 1, [1e-30, 1e-30]),
        ("prod", [1e30, 1e30], 1, [1e30, 1e30]),
        ("prod", [np.inf, 2], 1, [2, np.inf]),
        ("prod", [0, 3, np.nan], 1, [np.nan, np.nan, 0]),
    ],
)
def test_gradients_at_the_edges(name, values, upstream, right):
    allowed = one(name, values).gradient(np.array([upstream]))
    np.testing.assert_allclose([allowed.low, allowed.high], [right, right], rtol=2 * F32.eps)
    assert allowed.nan.tolist() == np.isnan(right).tolist()


@each_reduction
def test_an_empty_segment_gives_initial_or_the_identity(name):
    right = {"sum": 0, "prod": 1, "max": -np.inf, "min": np.inf, "mean": np.nan}[name]
    for initial, answer in ((None, right), (3, 3)):
        allowed = one(name, [], initial=initial).forward()
        np.testing.assert_equal(
            [allowed.low[0], allowed.high[0], allowed.nan[0]], [answer] * 2 + [answer != answer]
        )


@pytest.mark.parametrize(("name", "values"), [("sum", [3e38, 3e38, -3e38]), ("prod", [1e30, 1e30, 1e-30])])
def test_an_overflow_that_depends_on_the_order_is_weak(name, values):
    assert one(name, values).forward().weak.all()


@pytest.mark.parametrize("offsets", [[0, 3], [-1, 2], [2, 1], [[0, 2]], []])
def test_invalid_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets"):
        Reduction("sum", np.ones(2), np.array(offsets), F32)
