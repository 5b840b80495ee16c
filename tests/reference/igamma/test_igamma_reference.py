"""The reference against Arb and Boost's published values."""

from importlib.resources import files

import numpy as np
import pytest
from flint import arb, ctx
from igamma_truth import distance, truth

from gpucts_reference.formats import FORMATS
from gpucts_reference.igamma import evaluate, regularized
from gpucts_reference.igamma.allowed import Allowed

FLOAT64 = FORMATS["float64"]
NAN, INF = np.nan, np.inf


def spread(rng, low, high, count):
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def box(a_range, x_range, count):
    rng = np.random.default_rng(count)
    return spread(rng, *a_range, count), spread(rng, *x_range, count)


def band(a_range, deviations, count):
    rng = np.random.default_rng(count)
    a = spread(rng, *a_range, count)
    return a, np.abs(a + np.sqrt(a) * rng.uniform(-deviations, deviations, count))


def crossed(a_values, x_values):
    return [grid.ravel() for grid in np.meshgrid(a_values, x_values)]


def with_neighbours(*values):
    return np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, INF)])


EXTREMES = [5e-324, 1e-310, FLOAT64.smallest_normal, 1e-20, 1.0, 700.0, 1e20, 1e307, FLOAT64.largest]
POINTS = {
    "around one": box((0.01, 3), (0.01, 3), 3000),
    "small a": box((1e-9, 2), (0.3, 6), 3001),
    "tiny": box((1e-320, 1), (1e-320, 750), 500),
    "middle": band((1, 70), 3, 3002),
    "tails": box((1, 1e3), (1e-3, 3e3), 1000),
    "large": band((50, 1e5), 38, 200),
    "huge, far": band((1e5, 1e33), 38, 100),
    "huge, near": band((1e5, 1e33), 2, 60),
    "whole range": box((1e-320, 1e308), (1e-320, 1e308), 400),
    "seams": crossed(
        with_neighbours(0.5, 1, 2, 10, 50), with_neighbours(0.5, 1, 2, 4, 5, 10, 15, 25, 50, 75)
    ),
    "extremes": [v[np.not_equal(*crossed(EXTREMES, EXTREMES))] for v in crossed(EXTREMES, EXTREMES)],
}


def enforced(a, x):
    allowed = Allowed(evaluate(a, x), FLOAT64)
    return (
        allowed.probability(upper=False),
        allowed.probability(upper=True),
        allowed.gradient(np.ones_like(a)),
    )


def tolerance(interval):
    return np.maximum(interval.high - interval.value, interval.value - interval.low)


@pytest.mark.parametrize("name", POINTS)
def test_error_is_a_sixteenth_of_the_tolerance_and_a_few_eps(name):
    a, x = POINTS[name]
    balls = zip(*map(truth, a, x), strict=True)
    for interval, right in zip(enforced(a, x), balls, strict=True):
        finite = np.isfinite(interval.value)
        assert all(right[i] > FLOAT64.largest for i in np.flatnonzero(~finite))
        error = np.array(list(map(distance, interval.value, right)))[finite]
        assert (error <= tolerance(interval[finite]) / 16).all()
        assert (error <= 16 * FLOAT64.eps * interval.value[finite] + 5e-324).all()


def test_boosts_published_values():
    with np.load(files("scipy.special") / "tests/data/boost.npz") as tables:
        names = [f"igamma_{size}_data_ipp-igamma_{size}_data" for size in ("small", "med", "int", "big")]
        a, x, _, q, _, p = np.concatenate([tables[name] for name in names]).T
    assert a.size == 1379
    for interval, published in zip(enforced(a, x), (p, q), strict=False):
        assert (np.abs(interval.value - published) <= tolerance(interval) / 16).all()


@pytest.mark.parametrize(
    ("a", "x", "p", "density"),
    [
        (0, 0, NAN, NAN), (INF, INF, NAN, NAN), (-1, 1, NAN, NAN), (1, -1, NAN, NAN), (-INF, 0, NAN, NAN),
        (NAN, 0, NAN, NAN), (NAN, INF, NAN, NAN), (INF, NAN, NAN, NAN), (0, NAN, NAN, NAN),
        (0, 2, 1, 0), (-0.0, INF, 1, 0), (2, INF, 1, 0), (INF, 2, 0, 0), (INF, 0, 0, 0),
        (0.5, 0, 0, INF), (1, -0.0, 0, 1), (2, 0, 0, 0),
    ],
)  # fmt: skip
def test_conventions(a, x, p, density):
    found = evaluate(a, x)
    np.testing.assert_equal((found.p, found.q, found.density), (p, 1 - p, density))


@pytest.mark.parametrize("a", [1e40, 1e200, FLOAT64.largest])
def test_the_distribution_is_narrower_than_one_step_of_x(a):
    p, q = regularized(a, [np.nextafter(a, 0), a])
    np.testing.assert_allclose([p, q], [[0, 0.5], [1, 0.5]], rtol=1e-15)


def test_arguments_broadcast_and_may_be_empty_or_of_any_type():
    p, q = regularized(np.array([[1], [1]], np.int32), np.array([0.5, 1, 2], np.float32))
    np.testing.assert_allclose(q, np.exp([[-0.5, -1, -2]] * 2), rtol=1e-15)
    assert p.shape == (2, 3)
    assert regularized(np.empty((0, 2)), 1.0)[0].shape == (0, 2)


def test_a_point_does_not_depend_on_its_neighbours():
    a, x = band((0.01, 1e6), 5, 20000)
    np.testing.assert_allclose(regularized(a[::-1], x[::-1])[0][::-1], regularized(a, x)[0], rtol=1e-15)


@pytest.mark.parametrize("name", ["around one", "small a", "middle", "tails"])
def test_estimated_conditions_are_near_the_true_ones(name):
    a, x = (v[:150] for v in POINTS[name])
    allowed = Allowed(evaluate(a, x), FLOAT64)
    step = 2.0**-30
    for i in np.flatnonzero(np.minimum(allowed.at.p, allowed.at.q) > 0):
        points = (a[i], x[i]), (a[i] * (1 + step), x[i]), (a[i], x[i] * (1 + step))
        tail = int(allowed.at.q[i] < allowed.at.p[i])
        for column, estimate in ((tail, allowed.tail_condition), (2, allowed.density_condition)):
            here, *moved = (truth(*point)[column] for point in points)
            with ctx.workprec(100):
                true = float(sum((abs(value / here - 1) for value in moved), arb(0))) / step
            assert (1 + estimate[i]) / (1 + true) == pytest.approx(1, abs=0.2)
