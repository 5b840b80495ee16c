"""Results and gradients against the reference."""

from dataclasses import replace

import numpy as np

from gpucts.errormap import Plot
from gpucts.host import Call, Observation
from gpucts.record import Axis
from gpucts.verdict import Verdict
from gpucts_cases.igamma import calls, facts, regimes
from gpucts_reference.formats import Format
from gpucts_reference.igamma_allowed import WEAK_ABOVE
from gpucts_reference.interval import Bools, Floats, Interval

SIGNS = {"P": 1, "Q": -1}

_LEAST_PLOTTED = 300
"""Smaller calls add little to a map, and drawing would be a large share of their cost."""

# Finest where the kernel has its seams, and still covering all of float64.
_EDGES = (
    5e-324, 2.3e-308, 1e-100, 1.2e-38, 1e-20, 1e-12, 1e-8, 1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.5,
    1, 1.1, 2, 5, 10, 20, 30, 50, 100, 150, 200, 300, 1e3, 3e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e10, 1e12, 1e14,
    1e16, 1e20, 4e36, 1e100, 2.5e305, 1.7e308,
)  # fmt: skip


def _plots(title: str, points: facts.Points) -> list[Plot]:
    at = points.at
    if at.a.size < _LEAST_PLOTTED:
        return []
    a = np.where((at.a >= 0) & (at.x >= 0), at.a, np.nan)
    return [Plot(f"igamma {title}, {points.number.name}", Axis("a", _EDGES), a, Axis("x", _EDGES), at.x)]


def values(call: Call, observation: Observation, verdict: Verdict) -> None:
    points = facts.Points(call)
    gradients = facts.Gradients(call, points) if "upstream" in call else None
    strong = np.ones(points.at.a.shape, dtype=bool)
    for function in call["functions"]:
        allowed = probability(points, function, observation, verdict)
        strong &= ~allowed.weak
        regimes.note_points(points, function, ~allowed.weak, verdict)
        verdict.equal(f"type of {function}", observation[f"type of {function}"], calls.type_name(call, "out"))
        if gradients:
            _gradient(call, points, gradients, function, observation, verdict)
    verdict.equal("side effects", observation["side effects"], [])
    verdict.count(int(np.count_nonzero(strong)), "points")
    regimes.note_call(call, verdict)


def tiled(call: Call, observation: Observation, verdict: Verdict) -> None:
    points = facts.Points(call | {"a": np.stack([call["a"]] * 2)})
    for function in call["functions"]:
        probability(points, function, observation, verdict)


def probability(points: facts.Points, function: str, observation: Observation, verdict: Verdict) -> Interval:
    allowed = points.allowed.probability(upper=function == "Q")
    known = facts.of_probability(points, function, allowed)
    plots = _plots("P and Q", points)
    verdict.within(function, observation[function], allowed, known, inputs=points.inputs, plots=plots)
    return allowed


def _gradient(
    call: Call,
    points: facts.Points,
    gradients: facts.Gradients,
    function: str,
    observation: Observation,
    verdict: Verdict,
) -> None:
    name, upstream = f"d{function}/dx", SIGNS[function] * call["upstream"].astype(np.float64)
    allowed, known = gradients.allowed.gradient(upstream), gradients.facts(upstream)
    if call["x"].shape == allowed.value.shape:
        inputs = points.inputs | {"upstream": call["upstream"]}
        verdict.within(name, observation[name], allowed, known, inputs=inputs, plots=_plots("d/dx", points))
    else:
        total = _summed(verdict.granted(name, allowed, known), call["x"].shape, gradients.number)
        verdict.within(f"summed {name}", observation[name], total, at=(name,), inputs={"x": call["x"]})
    verdict.equal(f"type of {name}", observation[f"type of {name}"], calls.type_name(call, "x"))


@np.errstate(all="ignore")
def _summed(terms: Interval, shape: tuple[int, ...], number: Format) -> Interval:
    """The gradient of a broadcast x: the sum, in any order, over the points that share an element of it."""
    padded = (1,) * (terms.value.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)

    def total(part: Floats) -> Floats:
        return np.asarray(part.sum(axes)).reshape(shape)

    mass = total(np.maximum(np.abs(terms.low), np.abs(terms.high)))
    rounding = (total(np.ones_like(terms.low)) * number.accumulator.eps + number.eps) * mass
    rounding += number.smallest_subnormal
    found = Interval.between(total(terms.value), total(terms.low) - rounding, total(terms.high) + rounding)
    unbounded = ~(mass + rounding < number.largest) | (total(terms.nan.astype(float)) > 0)
    floor = number.accumulator.smallest_normal / number.eps
    wide = found.high - found.low > np.maximum(2 * WEAK_ABOVE * total(np.abs(terms.value)), floor)
    return or_anything(replace(found, weak=np.asarray(wide)), unbounded)


def or_anything(allowed: Interval, where: Bools) -> Interval:
    """Where a term is unbounded or NaN, nothing follows for what is derived from it: weakly judged."""
    low, high = np.where(where, -np.inf, allowed.low), np.where(where, np.inf, allowed.high)
    return Interval(
        allowed.value, low, high, np.asarray(allowed.nan | where), np.asarray(allowed.weak | where)
    )
