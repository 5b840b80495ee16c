"""The facts that igamma's known defects ask about, and a model of each defect, derived from its cause.

Each `Cause` bounds the error that one flaw in the kernel can add. A known defect covers the points where that
bound exceeds half the tolerance, because ordinary rounding stays within the other half.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.igamma.branches import Branches, branches
from gpucts_cases.igamma.regimes import of_points
from gpucts_cases.kits.elementwise.operator import Operator, Points, type_name
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.igamma import evaluate
from gpucts_reference.igamma.allowed import Allowed
from gpucts_reference.interval import Bools, Floats, Interval

_SERIES_TERMS = 2000
_LANCZOS_SHIFT = 5.52468
SIGNS = {"P": 1, "Q": -1}


class GammaPoints(Points):
    """The points of one call, with igamma's own tolerances and facts."""

    def __init__(self, operator: Operator, call: Call) -> None:
        super().__init__(operator, call)
        self.at = evaluate(*self.inputs.values())
        self.allowed = Allowed(self.at, self.number)
        a = self.inputs["a"]
        self.undefined = np.asarray(((a == 0) | (a == np.inf)) & self.is_users)
        """Where torch takes a limit in a. A user's function may give NaN, or anything if none exists."""

    def result(self, function: str) -> tuple[Interval, Facts]:
        allowed = self.allowed.probability(upper=function == "Q")
        if self.is_users:
            allowed = replace(allowed, nan=allowed.nan | self.undefined)
            allowed = allowed.or_anything(self.undefined & (self.inputs["a"] == self.inputs["x"]))
        return allowed, self.facts | _of_probability(self, function, allowed)

    def gradient(self, function: str, name: str) -> tuple[Interval, Facts]:
        upstream = SIGNS[function] * self.held("upstream")
        allowed = self._gradients.allowed.gradient(upstream)
        if self.is_users:  # where the function is not defined, neither is its gradient
            allowed = allowed.or_anything(self.undefined | np.isnan(self.at.p))
        return allowed, self.facts | self._gradients.facts(upstream)

    def regimes(self, function: str) -> dict[str, Bools]:
        return of_points(self.at, self.branches[function], self.number)

    @cached_property
    def _gradients(self) -> "_Gradients":
        return _Gradients(self)

    @cached_property
    def branches(self) -> dict[str, Branches]:
        return branches(self.at, self.number)

    @cached_property
    def weight(self) -> Floats:
        """The prefactor x^a e^-x / Γ(a), by which the kernel multiplies its sums."""
        return np.exp(self.at.log_density + np.log(self.at.x))

    def power_overflows(self, number: Format) -> Bools:
        with np.errstate(all="ignore"):
            return self.at.regular & (self.at.a / number.largest * np.log(self.at.x) > 1 - 4 * number.eps)


def _short_pi(pi: float, points: GammaPoints, branch: Branches) -> Floats:
    # The correction term is off by half the relative error of π, and is at most 0.37·weight/a.
    return np.where(branch.asymptotic, abs(pi / np.pi - 1) / 2 * 0.37 * points.weight / points.at.a, 0)


def _series_cut(points: GammaPoints, branch: Branches) -> Floats:
    # The omitted terms, relative to the sum, are smaller than the last term that was added.
    a, x = points.at.a, points.at.x
    last_term = np.exp(_SERIES_TERMS * (np.log(x / a) - np.log1p(_SERIES_TERMS / a) / 2))
    return np.where(branch.lower_series & (x < a), last_term * points.at.p, 0)


def _power_underflow(points: GammaPoints, branch: Branches) -> Floats:
    # A subnormal power has an absolute error of up to the smallest subnormal.
    a, x = points.at.a, points.at.x
    share = points.number.accumulator.smallest_subnormal * np.exp(-a * np.log(x / (a + _LANCZOS_SHIFT)))
    return np.where(branch.lanczos & (a < 200) & (x < a), share * points.at.p, 0)


def _one_plus_a(points: GammaPoints, branch: Branches) -> Floats:
    # 1 + a is off by up to eps/2, and ln Γ has the slope −0.577 there.
    return np.where(branch.upper_series, 0.3 * points.number.accumulator.eps, 0)


def _log_of_a(points: GammaPoints, branch: Branches) -> Floats:
    # The exponent is about ln a: one ulp for ln Γ(a), and half an ulp for the subtraction.
    share = 1.5 * points.number.accumulator.eps * -np.log(points.at.a)
    summed = np.where(branch.lower_series, points.at.p, points.at.q)
    return np.where(points.at.regular & (points.at.a < 1), share * summed, 0)


def _fraction_drift(points: GammaPoints, branch: Branches) -> Floats:
    # The fraction needs ln²(eps)/16x steps. Evaluated forwards, its error has a standard deviation of eps/4
    # for each step. The bound is sixteen standard deviations.
    eps = points.number.accumulator.eps
    steps = np.log(eps) ** 2 / 16 / points.at.x
    return np.where(branch.continued_fraction, 4 * steps * eps * points.at.q, 0)


@dataclass(frozen=True)
class Cause:
    """One source of error in the kernel, with a bound on the absolute error that it adds at each point."""

    meaning: str
    bound: Callable[[GammaPoints, Branches], Floats]
    only_lowers_p: bool = False


CAUSES = {
    "float32_pi": Cause("π rounded to float32", partial(_short_pi, float(np.float32(np.pi)))),
    "ten_place_pi": Cause("π cut to ten places", partial(_short_pi, 3.1415926535)),
    "series_cut": Cause("stopping the series at 2000 terms", _series_cut, only_lowers_p=True),
    "power_underflow": Cause("a subnormal power in the prefactor", _power_underflow),
    "one_plus_a": Cause("rounding 1 + a", _one_plus_a),
    "log_of_a": Cause("passing a tiny a through its logarithm", _log_of_a),
    "fraction_drift": Cause("running the continued fraction forwards", _fraction_drift),
}

FACTS = {
    **{one.name: Fact(bool, f"the kernel takes its {one.name} branch") for one in fields(Branches)},
    "power_overflows": Fact(bool, "a·ln x is formed, and overflows"),
    "prefactor_flushed": Fact(bool, "x^a e^-x / Γ(a) is so small that the kernel flushes it to 0"),
    **{name: Fact(float, f"the error from {c.meaning}, in tolerances") for name, c in CAUSES.items()},
    **{f"{name}_model": Fact(Interval, f"the results after {c.meaning}") for name, c in CAUSES.items()},
    "gradient_steps": Fact(str, 'the precision of the gradient\'s steps: "full", "16-bit" or "narrow a"'),
    "a_subnormal_in_float32": Fact(bool, "a is subnormal in float32, and is not a float64"),
    "exponent_rounding": Fact(float, "the error from rounding the density's exponent, in tolerances"),
    "exponent_rounding_model": Fact(Interval, "the gradients after rounding the density's exponent"),
    "forward_model": Fact(Interval, "in the range law, the results allowed for P or Q itself"),
}


def _of_probability(points: GammaPoints, function: str, allowed: Interval) -> dict[str, Any]:
    """Returns the facts about the elements of P or Q. Most are functions, evaluated only on demand."""
    branch, number = points.branches[function], points.number.accumulator

    @cache
    @np.errstate(all="ignore")
    def bound(name: str) -> Floats:
        return CAUSES[name].bound(points, branch)

    @cache
    def computed() -> Interval:
        """The causes act in the kernel's own precision, before a 16-bit result is rounded."""
        return allowed if points.number is number else Allowed(points.at, number).probability(function == "Q")

    @np.errstate(all="ignore")
    def in_tolerances(name: str) -> Floats:
        return bound(name) / (computed().value - computed().low)

    def model(name: str) -> Interval:
        low, high = computed().low, computed().high
        either_way = not CAUSES[name].only_lowers_p
        if either_way or function == "P":
            low = low - bound(name)
        if either_way or function == "Q":
            high = high + bound(name)
        return points.allowed.stored(replace(computed(), low=low, high=high))

    @np.errstate(all="ignore")
    def flushed() -> Bools:
        # Lanczos's sum, about 1.426/a, overflows a little before the logarithms' own cut-off.
        return points.at.regular & (points.weight * number.largest < np.where(branch.lanczos, 1.43, 1.001))

    return {
        **vars(branch),
        "power_overflows": lambda: points.power_overflows(number) & ~branch.asymptotic & ~branch.lanczos,
        "prefactor_flushed": flushed,
        **{name: partial(in_tolerances, name) for name in CAUSES},
        **{f"{name}_model": partial(model, name) for name in CAUSES},
    }


class _Gradients:
    """The allowed values of d/dx, and the facts about them."""

    def __init__(self, points: GammaPoints) -> None:
        self._points, self.number = points, points.gradient_format("x")
        self.allowed = Allowed(points.at, self.number)
        of_a = FORMATS.get(type_name(points.call, "a"), FORMATS["float32"])
        self._eps = max(of_a.eps, self.number.eps)
        narrow = "narrow a" if of_a.eps > self.number.eps else "full"
        self._steps = narrow if self.number is self.number.accumulator else "16-bit"

    @cached_property
    @np.errstate(all="ignore")
    def _exponent_error(self) -> Floats:
        """Autograd forms exp((a − 1) ln x − x − ln Γ(a)). Each term carries up to three ulps of error."""
        at = self._points.at
        power = (at.a - 1) * np.log(at.x)
        log_gamma = (at.a + 0.5) * np.log1p(at.a) - at.a - np.log(at.a)  # to within 0.09
        terms = np.abs(power) + at.x + np.abs(log_gamma) + 1
        return np.where(at.regular, np.minimum(3 * self._eps * terms, FORMATS["float64"].largest), 0)

    @cached_property
    @np.errstate(all="ignore")
    def _exponent_in_tolerances(self) -> Floats:
        return self._exponent_error / (1 + self.allowed.density_condition) / self.allowed.unit

    def _a_subnormal_in_float32(self) -> Bools:
        size, wide = np.abs(self._points.inputs["a"]), type_name(self._points.call, "a") == "float64"
        return np.asarray((size > 0) & (size < np.finfo(np.float32).tiny) & (not wide))

    def facts(self, upstream: Floats) -> dict[str, Any]:
        return {
            "a_subnormal_in_float32": self._a_subnormal_in_float32,
            "gradient_steps": self._steps,
            "power_overflows": partial(self._points.power_overflows, self.number),
            "exponent_rounding": lambda: self._exponent_in_tolerances,
            "exponent_rounding_model": lambda: self.allowed.drifted_gradient(
                upstream, self._exponent_error, self.number
            ),
        }
