"""Observations against the reference."""

import numpy as np

from gpucts.host import Observation
from gpucts.verdict import Verdict
from gpucts_cases.segment_reduce import calls, facts, regimes
from gpucts_cases.segment_reduce.calls import Call
from gpucts_reference.interval import Interval
from gpucts_reference.segment_reduce import Reduction

UNIT = "segment elements"
"""Input elements whose result met the strict interval, that interval not being weak."""


def _values(
    call: Call, reduction: Reduction, seen: Observation, verdict: Verdict, at: tuple[str, ...] = ()
) -> int:
    """Judges the output and any gradient, and returns how many elements that amounts to."""
    output, allowed, segments = seen["output"], reduction.forward(), reduction.segments
    verdict.within("output", output, allowed, facts.of_output(reduction), at=(*at, "output"), unit=None)
    if output.shape != allowed.value.shape:
        return 0
    for regime in regimes.reached(call, reduction, ~allowed.weak):
        verdict.reach(regime)
    if "upstream" not in call:
        return int(segments.lengths @ segments.totals(allowed.admits(output) & ~allowed.weak))
    data, upstream, grad = call["data"], call["upstream"], seen["grad"]
    allowed, about = reduction.gradient(upstream), facts.of_gradient(reduction, data, upstream, output)
    verdict.within("grad", grad, allowed, about, at=(*at, "grad"), inputs={"data": data}, unit=None)
    return int(np.count_nonzero(segments.terms(allowed.admits(grad) & ~allowed.weak)))


def reduction(call: Call, seen: Observation, verdict: Verdict) -> None:
    verdict.count(_values(call, calls.reduction(call), seen, verdict), UNIT)
    verdict.equal("side effects", seen["side effects"], [])


def tiled(call: Call, seen: Observation, verdict: Verdict) -> None:
    """Repeats of one tile are counted apart from elements that each had a reference of their own."""
    judged = min(
        _values(call, calls.reduction(call), seen[end], verdict, (end,)) for end in ("least", "greatest")
    )
    verdict.count(judged * call["tiles"], "tiled elements")
    verdict.reach("past 2^31 elements", calls.is_huge(call))


def _moved(call: Call, sign: int) -> Call:
    return call | {"data": call["data"] + sign * call["step"]}


@np.errstate(invalid="ignore")
def differences(call: Call, seen: Observation, verdict: Verdict) -> None:
    """Each reduction is linear in one term at a time, so a difference has no error but that of its ends."""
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


def invalid(call: Call, seen: Observation, verdict: Verdict) -> None:
    flaw = calls.flaw(call)
    if flaw == "none" or call.get("unsafe"):
        raise ValueError("only an invalid call in safe mode has to be refused")
    verdict.equal("outcome", seen["outcome"], "an exception", context=flaw.replace("_", " "))
    verdict.equal("side effects", seen["side effects"], [])
    verdict.reach(f"invalid: {flaw}")


def feature(call: Call, seen: Observation, verdict: Verdict) -> None:
    """The data are small integers, so differences of the reference are its derivatives."""
    verdict.record(f"{call['feature']} of {call['reduce']}", seen["outcome"])
    verdict.count(1, "checks")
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
