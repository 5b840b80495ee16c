"""Checks identities ("laws") and finite differences, which compare a device's results with each other.

They would catch a mistake that the kernel shares with the reference. Each row of a call is a group of related
points. The tolerance is the sum of the tolerances of the results involved, widened for known defects.
"""

from dataclasses import replace

import numpy as np

from gpucts.host import Call, Observation, Unsupported
from gpucts.verdict import Verdict
from gpucts_cases.igamma.facts import SIGNS, GammaPoints
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_reference.conditioning import WEAK_ABOVE
from gpucts_reference.interval import Floats, Interval

LAWS = {"range": 1, "complement": 1, "monotone": 2, "recurrence": 2}
"""Each law, with the number of points in a row of its calls."""


def _expressions() -> dict[str, str]:
    expressions = {"P + Q": "(P + Q)"}
    for function, sign in SIGNS.items():
        rise = f"({sign} * ({function}[:, -1] - {function}[:, 0]))"
        expressions[f"range of {function}"] = function
        expressions[f"wrong-way step of {function}"] = f"{rise}.clamp(max=0)"
        expressions[f"step of {function} in a"] = rise
    return expressions


EXPRESSIONS = _expressions()
"""The source with which a script computes each quantity that the laws compare."""


def _radius(interval: Interval) -> Floats:
    """Returns how far each result may be from the right value. It is infinite where NaN is allowed."""
    return np.where(
        interval.nan, np.inf, np.maximum(interval.high - interval.value, interval.value - interval.low)
    )


def _near(value: Floats, radius: Floats, scale: Floats, points: GammaPoints) -> Interval:
    """Allows anything within `radius` of `value`.

    The check is weak where that is wide compared with `scale`.
    """
    radius = radius + 4 * np.finfo(float).eps * scale  # the rounding errors of this check itself
    weak = radius > max(WEAK_ABOVE, 4 * points.number.eps) * scale
    found = replace(Interval.between(value, value - radius, value + radius), weak=weak)
    return found.or_anything(~(radius < np.inf))


@np.errstate(all="ignore")
def laws(operator: Operator, call: Call, observation: Observation, verdict: Verdict) -> None:
    points = GammaPoints(operator, call)
    got = {function: observation[function].astype(np.float64) for function in call["functions"]}
    tolerated = {function: verdict.granted(function, *points.result(function)) for function in got}
    first = {name: values[:, 0] for name, values in points.inputs.items()}
    if call["law"] == "complement":
        if len(got) < len(SIGNS):
            raise Unsupported("P + Q = 1 needs --impl for both igamma and igammac")
        one = np.ones_like(got["P"])
        allowed = _near(one, _radius(tolerated["P"]) + _radius(tolerated["Q"]), one, points)
        verdict.within("P + Q", got["P"] + got["Q"], allowed, inputs=points.inputs)
        return
    for function in got:
        forward, rise = tolerated[function], SIGNS[function] * (got[function][:, -1] - got[function][:, 0])
        radius, scale = _radius(forward).sum(1), forward.value.max(1)
        if call["law"] == "range":
            known = {**points.result(function)[1], "forward_model": forward}
            inside = replace(
                Interval.between(np.full_like(got[function], 0.5), 0, 1),
                nan=np.isnan(forward.value) | points.undefined,
            )
            verdict.within(
                f"range of {function}", got[function], inside, known, at=(function,), inputs=points.inputs
            )
        elif call["law"] == "monotone":  # the second point has the larger x or the smaller a
            allowed = _near(np.zeros_like(rise), radius, scale, points)
            verdict.within(f"wrong-way step of {function}", np.minimum(rise, 0), allowed, inputs=first)
        else:  # P(a, x) − P(a + 1, x) is the density at (a + 1, x), the first point
            allowed = _near(points.at.density[:, 0], radius, scale, points)
            verdict.within(f"step of {function} in a", rise, allowed, inputs=first)


@np.errstate(all="ignore")
def differences(operator: Operator, call: Call, observation: Observation, verdict: Verdict) -> None:
    """Each row holds x − h, x and x + h. The gradient in the middle must match the forward's own slope."""
    points = GammaPoints(operator, call)
    a, x, density = points.at.a[:, 1], points.at.x[:, 1], points.at.density[:, 1]
    span = points.at.x[:, 2] - points.at.x[:, 0]
    # Twice the leading error term, h²/6 times the third derivative of P.
    truncation = density * ((span / x) ** 2 * ((a - 1 - x) ** 2 + np.abs(a - 1))) / 12
    for function in call["functions"]:
        name, upstream = f"d{function}/dx", call["upstream"]
        tolerated = verdict.granted(name, *points.gradient(function, "x"))
        slope = upstream[:, 1] * (observation[function][:, 2] - observation[function][:, 0]) / span
        forward = _radius(verdict.granted(function, *points.result(function)))[:, ::2].sum(1) / span
        radius = np.abs(upstream[:, 1]) * (forward + truncation) + _radius(tolerated)[:, 1]
        allowed = _near(slope, radius, np.abs(tolerated.value[:, 1]), points)
        verdict.within(f"{name} beside the slope", observation[name][:, 1], allowed, inputs={"a": a, "x": x})
