"""Checks an elementwise operator's results and gradients against the reference, and notes coverage goals."""

from dataclasses import replace

import numpy as np

from gpucts.errormap import Plot
from gpucts.host import Call, Observation
from gpucts.record import Axis
from gpucts.verdict import Verdict
from gpucts_cases import layouts
from gpucts_cases.kits import operators
from gpucts_cases.kits.elementwise.operator import Domain, Operator, Points, type_name
from gpucts_reference import conditioning
from gpucts_reference.conditioning import WEAK_ABOVE
from gpucts_reference.formats import Format
from gpucts_reference.interval import Bools, Floats, Interval

_LEAST_PLOTTED = 300
"""Smaller calls add little to an error map, and drawing would be a large share of their cost."""
_DECADES = (5e-324, 1e-100, 1e-38, 1e-12, 1e-4, 0.01, 0.1, 1, 3, 10, 100, 1e4, 1e12, 1e38, 1e100, 1.7e308)


def values(operator: Operator, call: Call, seen: Observation, verdict: Verdict) -> None:
    """Checks the value and dtype of each result and gradient, and that there were no side effects."""
    points = operator.points(operator, call)
    checked = np.ones(operator.shape(call), dtype=bool)
    for function in call["functions"]:
        checked &= _result(points, function, seen, verdict)
        dtypes = {function: type_name(call, operator.written(call.get("form", "function")))}
        if "upstream" in call:
            for name in operator.differentiable:
                _gradient(points, function, name, seen, verdict)
                dtypes[f"d{function}/d{name}"] = type_name(call, name)
        with verdict.aside():
            for quantity, dtype in dtypes.items():
                verdict.equal(f"type of {quantity}", seen[f"type of {quantity}"], dtype)
    operators.judge_side_effects(seen, verdict)
    verdict.count(int(np.count_nonzero(checked)), "points")
    if "form" in call:
        verdict.cover("call forms")
    if call["dtype"] in ("float16", "bfloat16"):
        verdict.cover(call["dtype"])
    if not checked.size:
        verdict.reach("empty")
    elif checked.any():
        for goal in _goals_reached(operator, call):
            verdict.reach(goal)


def tiled(operator: Operator, call: Call, seen: Observation, verdict: Verdict) -> None:
    """Checks a tiled call.

    Its observation has two rows: each point's least and greatest result over all tiles.
    """
    points = operator.points(operator, call | {name: np.stack([call[name]] * 2) for name in operator.domains})
    for function in call["functions"]:
        _result(points, function, seen, verdict)


@np.errstate(all="ignore")
def second_derivative(operator: Operator, call: Call, seen: Observation, verdict: Verdict) -> None:
    """Checks a second derivative against its own tolerance plus the first derivative's relative tolerance."""
    (function,), first, second = call["functions"], operator.differentiable[-1], call["again_in"]
    points, declared = operator.points(operator, call), operator.functions[function]
    formulas, upstream = (declared.value, declared.second_derivatives[second]), points.held("upstream")
    own = conditioning.gradient(*formulas, [*points.inputs.values()], upstream, points.number)
    slope = verdict.granted(f"d{function}/d{first}", *points.gradient(function, first))
    inside = np.all([np.isfinite(values) & (values != 0) for values in points.inputs.values()], axis=0)
    share = np.fmax(slope.high - slope.value, slope.value - slope.low) / np.abs(slope.value)
    slack = np.where(inside & np.isfinite(share * own.value), share * np.abs(own.value), 0)
    allowed = replace(own, low=own.low - slack, high=own.high + slack)
    # Where the first derivative has underflowed, or may be anything, nothing follows for the second.
    allowed = allowed.or_anything(inside & (slope.nan | slope.weak | (share > WEAK_ABOVE)))
    verdict.cover("second derivatives")
    quantity = f"d2{function}/d{first}d{second}"
    verdict.within(
        quantity, seen[quantity], allowed, points.facts, inputs=points.inputs | {"upstream": upstream}
    )


def quantities(operator: Operator) -> list[str]:
    """Returns the names of everything that is compared for this operator."""
    gradients = [
        f"d{function}/d{name}" for function in operator.functions for name in operator.differentiable
    ]
    results = [*operator.functions, *gradients]
    return [
        *results,
        *(f"summed {name}" for name in gradients),
        *(f"{aspect} of {name}" for aspect in ("type", "shape") for name in results),
        *(
            f"d2{name}/d{operator.differentiable[-1]}d{second}"
            for name, function in operator.functions.items()
            for second in function.second_derivatives
        ),
        *operators.QUANTITIES,
    ]


def coverage_goals(operator: Operator) -> list[str]:
    """Returns the kinds of input that a full run must check."""
    goals = [
        *operator.examples,
        *(f"form {form}" for form in operator.forms),
        *(f"layout {kind}" for kind in layouts.KINDS),
        *(f"size at a {width}" for width in layouts.WIDTHS),
        *(f"scalar {name}" for name in operator.domains),
    ]
    if len(operator.domains) > 1:
        goals += ["broadcast", "promotion"]
    return [*goals, "empty"]


def _goals_reached(operator: Operator, call: Call) -> set[str]:
    size = int(np.prod(operator.shape(call)))
    reached = {f"form {call.get('form', 'function')}"}
    for name in operator.domains:
        kinds = layouts.kinds(call[name].shape, call.get("layouts", {}).get(name))
        reached |= {f"layout {kind}" for kind in kinds}
        if call[name].ndim == 0:
            reached.add(f"scalar {name}")
    if width := layouts.boundary(size):
        reached.add(f"size at a {width}")
    if 1 < min(call[name].size for name in operator.domains) < size:
        reached.add("broadcast")
    if len({type_name(call, name) for name in operator.domains}) > 1:
        reached.add("promotion")
    return reached


def _result(points: Points, function: str, seen: Observation, verdict: Verdict) -> Bools:
    """Checks one function's result, and returns which elements count as checked."""
    allowed, facts = points.result(function)
    plots = _plots(" and ".join(points.operator.functions), points, allowed)
    checked = verdict.within(function, seen[function], allowed, facts, inputs=points.inputs, plots=plots)
    verdict.cover("values")
    for goal, inside in points.regimes(function).items():
        verdict.reach(goal, int(np.count_nonzero(inside & checked)))
    return checked


def _gradient(points: Points, function: str, name: str, seen: Observation, verdict: Verdict) -> None:
    quantity, argument = f"d{function}/d{name}", points.call[name]
    allowed, facts = points.gradient(function, name)
    verdict.cover("gradients")
    if argument.shape == allowed.value.shape:
        inputs = points.inputs | {"upstream": points.call["upstream"]}
        plots = _plots(f"d/d{name}", points, allowed)
        verdict.within(quantity, seen[quantity], allowed, facts, inputs=inputs, plots=plots)
    else:
        total = _summed(
            verdict.granted(quantity, allowed, facts), argument.shape, points.gradient_format(name)
        )
        verdict.within(f"summed {quantity}", seen[quantity], total, at=(quantity,), inputs={name: argument})


def _plots(title: str, points: Points, allowed: Interval) -> list[Plot]:
    """Returns an error map over the first two arguments, or over the only argument and the right result."""
    if allowed.value.size < _LEAST_PLOTTED:
        return []
    operator, columns = points.operator, points.inputs | {"result": allowed.value}
    axes = []
    for name, domain in [*operator.domains.items(), ("result", Domain())][:2]:
        every = {*_DECADES, *(-edge for edge in _DECADES), *domain.branch_points}
        edges = operator.edges or sorted(edge for edge in every if domain.low <= edge <= domain.high)
        inside = (columns[name] >= domain.low) & (columns[name] <= domain.high)
        axes.append((Axis(name, tuple(edges)), np.where(inside, columns[name], np.nan)))
    return [Plot(f"{operator.name} {title}, {points.number.name}", *axes[0], *axes[1])]


@np.errstate(all="ignore")
def _summed(terms: Interval, shape: tuple[int, ...], number: Format) -> Interval:
    """Returns the allowed gradient of a broadcast argument: a sum, in any order, of the `terms` that share
    it.
    """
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
    return replace(found, weak=np.asarray(wide)).or_anything(unbounded)
