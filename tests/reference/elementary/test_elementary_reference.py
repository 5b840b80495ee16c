import mpmath
import numpy as np
import pytest

from gpucts_reference import elementary
from gpucts_reference.formats import FORMATS

FLOAT32, FLOAT64 = FORMATS["float32"], FORMATS["float64"]
RNG = np.random.default_rng(0)
NEAR = 2.0 ** RNG.uniform(-50, -1, 100) * RNG.choice([-1, 1], 100)
POSITIVE = np.concatenate([10 ** RNG.uniform(-320, 300, 100), RNG.uniform(0, 30, 100), 1 + NEAR, 2 + NEAR])
SIGNED = np.concatenate([NEAR, RNG.uniform(-745, 709, 200)])
CERTIFIED = {
    "exp": (mpmath.exp, SIGNED),
    "expm1": (mpmath.expm1, SIGNED),
    "log": (mpmath.log, POSITIVE),
    "log1p": (mpmath.log1p, np.concatenate([NEAR, POSITIVE, -RNG.random(100)])),
    "sqrt": (mpmath.sqrt, POSITIVE),
    "erfc": (mpmath.erfc, np.concatenate([NEAR, RNG.uniform(-6, 28, 300)])),
    "lgamma": (mpmath.loggamma, POSITIVE),
    "pow": (mpmath.power, POSITIVE, RNG.uniform(-700, 700, 400) / np.log(POSITIVE)),
}


@pytest.mark.parametrize("name", elementary.ULPS["cuda"]["float64"])
def test_values_are_as_accurate_as_claimed(name):
    function, *arguments = CERTIFIED[name]
    with mpmath.workprec(200):
        for got, *point in zip(elementary.evaluate(name, *arguments), *arguments, strict=True):
            numerator, denominator = got.as_integer_ratio()
            right = function(*map(mpmath.mpf, point))
            assert abs(mpmath.mpf(numerator) / denominator / right - 1) < elementary.OWN_ERROR, point


@pytest.mark.parametrize("form", [FLOAT32, FLOAT64], ids=lambda form: form.name)
@pytest.mark.parametrize("ulps", [0, 1, 4])
def test_the_bound_is_sharp(form, ulps):
    interval = elementary.within_ulps(np.array([np.longdouble(4) / 3]), ulps, form)
    rounded = float(form.carrier(4 / 3))
    assert (interval.low[0], interval.high[0]) == (rounded - ulps * form.eps, rounded + ulps * form.eps)


@pytest.mark.parametrize(
    ("name", "x", "admitted", "refused"),
    [
        ("exp", 89, [np.inf], [FLOAT32.largest, np.nan]),
        ("exp", -100, [27 * 2.0**-149], [0]),
        ("exp", -np.inf, [0], [FLOAT32.smallest_normal]),
        ("log", 0, [-np.inf], [-FLOAT32.largest]),
        ("log", -1, [np.nan], [0, np.inf]),
        ("lgamma", 1, [0], [1e-30]),
    ],
)
def test_the_ends_of_the_range(name, x, admitted, refused):
    interval = elementary.allowed(name, "cuda", FLOAT32, [x])
    assert interval.admits(np.array(admitted)).all()
    assert not interval.admits(np.array(refused)).any()


def test_either_side_of_overflow_is_allowed_at_its_edge():
    interval = elementary.within_ulps(np.array([FLOAT32.largest], np.longdouble), 1, FLOAT32)
    assert interval.admits(np.array([FLOAT32.largest, np.inf])).all()


def test_lgamma_of_a_negative_number_is_only_weakly_judged():
    assert elementary.allowed("lgamma", "rocm", FLOAT64, [-2.5, 2.5]).weak.tolist() == [True, False]
