"""Checks what segment_reduce returned against the reference."""

from contextlib import nullcontext

import numpy as np

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.kits import implementations, operators
from gpucts_cases.segment_reduce import calls, conventions, facts, regimes
from gpucts_reference.interval import Interval

UNIT = "segment elements"
"""The unit of the totals: input elements whose result was checked tightly, and not an expected failure."""


def _values(call: Call, observation: Observation, verdict: Verdict, at: tuple[str, ...] = ()) -> int:
    """Checks the output and any gradient, and returns how many input elements that covers."""
    seen = observation[at[0]] if at else observation
    reduction = calls.reduction(call)
    output, segments = seen["output"], reduction.segments
    by_cub = observation["backend"] != "cpu" and call["data"].ndim == 1
    element_facts = facts.of_output(reduction, by_cub)
    is_users = implementations.is_users(observation)
    allowed = conventions.allowed_output(reduction, output) if is_users else reduction.forward()
    checked = verdict.within("output", output, allowed, element_facts, at=(*at, "output"), unit=None)
    if output.shape != checked.shape:
        return 0
    if is_users:
        conventions.explain_rounding(reduction, output, verdict)
    verdict.cover("values")
    for goal in regimes.reached(call, reduction, checked):
        verdict.reach(goal)
    if "upstream" not in call:
        return int(segments.lengths @ segments.totals(checked))
    verdict.cover("gradients")
    data, upstream = call["data"], call["upstream"]
    if is_users:
        allowed = conventions.allowed_gradient(reduction, upstream, seen["grad"])
    else:
        allowed = reduction.gradient(upstream)
    element_facts = facts.of_gradient(reduction, data, upstream, output)
    checked = verdict.within(
        "grad", seen["grad"], allowed, element_facts, at=(*at, "grad"), inputs={"data": data}, unit=None
    )
    return int(np.count_nonzero(segments.terms(checked)))


def reduction(call: Call, seen: Observation, verdict: Verdict) -> None:
    # A user's function may return early on empty data, and decline all else.
    with verdict.aside() if implementations.is_users(seen) and not call["data"].size else nullcontext():
        verdict.count(_values(call, seen, verdict), UNIT)
    implementations.judge_other_runs(lambda other: _values(call, other, verdict), seen, verdict)
    operators.judge_side_effects(seen, verdict)


def tiled(call: Call, seen: Observation, verdict: Verdict) -> None:
    """Checks the least and the greatest result over all tiles. Tiled elements have a total of their own."""
    checked = min(_values(call, seen, verdict, (end,)) for end in ("least", "greatest"))
    verdict.count(checked * call["tiles"], "tiled elements")
    verdict.reach(operators.HUGE, calls.is_huge(call))


def _moved(call: Call, sign: int) -> Call:
    """Returns the call with its data moved by `sign` times the step."""
    return call | {"data": call["data"] + sign * call["step"]}


@np.errstate(invalid="ignore")
def differences(call: Call, seen: Observation, verdict: Verdict) -> None:
    """Checks that the gradient predicts how the device's own output changes when one term moves.

    Each reduction is linear in a single term, so a finite difference has no truncation error, only that of
    its two ends.
    """
    centre, upstream = calls.reduction(call), call["upstream"]
    segments, span = centre.segments, _moved(call, 1)["data"] - _moved(call, -1)["data"]
    below, middle, above = (calls.reduction(_moved(call, sign)).forward() for sign in (-1, 0, 1))
    widths = sum(end.high - end.low + centre.fmt.eps * np.abs(end.value) for end in (below, middle, above))
    gradient = centre.gradient(upstream)
    own_width = np.abs(span) * (gradient.high - gradient.low + 2 * centre.fmt.eps * np.abs(gradient.value))
    change = upstream * (seen["above"] - seen["below"])
    slack = np.abs(upstream) * 2 * widths + segments.as_output(segments.add(segments.terms(own_width)))
    smooth = np.abs(above.value + below.value - 2 * middle.value) <= 2 * widths
    smooth &= segments.as_output(segments.add(segments.terms(span != 0)) == 1)
    low, high = np.where(smooth, change - slack, -np.inf), np.where(smooth, change + slack, np.inf)
    allowed = Interval(change, low, high, nan=~smooth, weak=~smooth)
    predicted = segments.as_output(segments.add(segments.terms(seen["grad"] * span)))
    verdict.within("change predicted by grad", predicted, allowed, unit="differences")
    verdict.cover("finite differences")


def invalid(call: Call, seen: Observation, verdict: Verdict) -> None:
    flaw = calls.flaw(call)
    operators.judge_refusal(seen, verdict, required=True, context=flaw.replace("_", " "))
    operators.judge_side_effects(seen, verdict)
    verdict.cover("invalid input")
    verdict.reach(f"invalid: {flaw}")


def feature(call: Call, seen: Observation, verdict: Verdict) -> None:
    """Checks an optional feature.

    The data are small integers, so finite differences are exact derivatives.
    """
    verdict.record(f"{call['feature']} of {call['reduce']}", seen["outcome"])
    operators.judge_refusal(seen, verdict, required=False)
    if "result" not in seen:
        return
    here, there = (calls.reduction(_moved(call, sign) | {"dtype": "float64"}) for sign in (0, 1))
    if call["feature"] == "integer_data":
        right = here.forward().value
    elif call["feature"] == "forward_mode":
        right = there.forward().value - here.forward().value
    else:
        right = there.gradient(call["upstream"]).value - here.gradient(call["upstream"]).value
    slack = 64 * here.fmt.eps * np.abs(call["data"]).max()
    verdict.within("result", seen["result"], Interval.between(right, right - slack, right + slack), unit=None)
