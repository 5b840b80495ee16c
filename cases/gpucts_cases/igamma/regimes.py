"""The regimes that a run must reach, and which of them a call does."""

import numpy as np

from gpucts.host import Call
from gpucts.verdict import Verdict
from gpucts_cases import layouts
from gpucts_cases.igamma import calls
from gpucts_cases.igamma.facts import Points
from gpucts_reference.interval import Bools

EXAMPLES = {
    "asymptotic, a below 200": (50, 55),
    "asymptotic, a above 200": (1000, 1020),
    "lower series, prefactor by logarithms": (5, 1),
    "lower series, prefactor by Lanczos": (5, 4),
    "lower series, prefactor by Lanczos for large a": (400, 280),
    "continued fraction, prefactor by logarithms": (5, 12),
    "continued fraction, prefactor by Lanczos": (5, 6),
    "continued fraction, prefactor by Lanczos for large a": (400, 520),
    "upper series, x up to 0.5": (0.125, 0.25),
    "upper series, x above 0.5": (0.5, 0.75),
    "far lower tail": (20, 0.25),
    "far upper tail": (2, 70),
    "a from 1e14, x near a": (1e14, 1e14 + 1e7),
    "subnormal argument": (0.125, 1e-310),
    "special value": (2, np.inf),
}
"""One float64 point (a, x) in each regime of points."""

_OF_CALLS = (
    *(f"form {form}" for form in calls.FORMS),
    *(f"layout {kind}" for kind in layouts.KINDS),
    *(f"size at a {width}" for width in layouts.WIDTHS),
    "broadcast",
    "scalar a",
    "scalar x",
    "empty",
    "promotion",
)

REGIMES = (*EXAMPLES, *_OF_CALLS)


def of_points(points: Points, function: str) -> dict[str, Bools]:
    at, branch = points.at, points.branches[function]
    large = (at.a >= 200) | (at.x >= 200)
    prefactors = {
        "logarithms": ~branch.lanczos,
        "Lanczos": branch.lanczos & ~large,
        "Lanczos for large a": branch.lanczos & large,
    }
    sums = {"lower series": branch.lower_series, "continued fraction": branch.continued_fraction}
    tiny = points.number.smallest_normal
    return {
        "asymptotic, a below 200": branch.asymptotic & (at.a < 200),
        "asymptotic, a above 200": branch.asymptotic & (at.a > 200),
        **{
            f"{kind}, prefactor by {way}": sums[kind] & prefactors[way] for kind in sums for way in prefactors
        },
        "upper series, x up to 0.5": branch.upper_series & (at.x <= 0.5),
        "upper series, x above 0.5": branch.upper_series & (at.x > 0.5),
        "far lower tail": (at.p < 1e-20) & (at.p > tiny),
        "far upper tail": (at.q < 1e-20) & (at.q > tiny) & (at.a > 1),
        "a from 1e14, x near a": branch.asymptotic & (at.a >= 1e14),
        "subnormal argument": at.regular & ((at.a < tiny) | (at.x < tiny)),
        "special value": ~at.regular,
    }


def note_points(points: Points, function: str, strong: Bools, verdict: Verdict) -> None:
    for name, inside in of_points(points, function).items():
        verdict.reach(name, int(np.count_nonzero(inside & strong)))


def note_call(call: Call, verdict: Verdict) -> None:
    a, x, size = call["a"], call["x"], int(np.prod(calls.shape(call)))
    kinds = layouts.kinds(a.shape, calls.layout(call, "a")) | layouts.kinds(x.shape, calls.layout(call, "x"))
    reached = {
        f"form {call.get('form', 'function')}": size > 0,
        **{f"layout {kind}": size > 0 for kind in kinds},
        f"size at a {layouts.boundary(size)}": layouts.boundary(size) is not None,
        "broadcast": 1 < min(a.size, x.size) < size,
        "scalar a": a.ndim == 0,
        "scalar x": x.ndim == 0,
        "empty": size == 0,
        "promotion": calls.type_name(call, "a") != calls.type_name(call, "x"),
    }
    for name, holds in reached.items():
        verdict.reach(name, holds)
