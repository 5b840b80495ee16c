"""Declares igamma and igammac as an elementwise operator, and adds laws and finite differences."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpucts.host import Call
from gpucts.subsystem import Array
from gpucts_cases.igamma import facts, generate, judge, regimes
from gpucts_cases.igamma.timing import TIMED, TIMED_FACTS
from gpucts_cases.kits.elementwise import calls, conventions, script, shrink
from gpucts_cases.kits.elementwise.operator import Domain, Function, Operator
from gpucts_cases.kits.elementwise.subsystem import properties, property_of, subsystem
from gpucts_cases.kits.shapes import one_of, require
from gpucts_cases.kits.timing import with_timing
from gpucts_reference.igamma import curvature, evaluate, regularized


def _probability(sign: int, a: Array, x: Array) -> Array:
    """Returns P or Q. The larger one is 1 minus the smaller in long double, so differences stay precise."""
    p, q = regularized(a, x)
    own, other = (p, q) if sign > 0 else (q, p)
    return np.where(own < other, own, 1 - other.astype(np.longdouble))


def _density(sign: int, a: Array, x: Array) -> Array:
    return sign * evaluate(a, x).density


def _function(sign: int, title: str) -> Function:
    second_derivatives = {
        "a": lambda a, x: sign * curvature.in_a(a, x),
        "x": lambda a, x: sign * curvature.in_x(a, x),
    }
    return Function(partial(_probability, sign), {"x": partial(_density, sign)}, title, second_derivatives)


def _check_rows(call: Call) -> None:
    columns = judge.LAWS.get(call.get("law", ""), 3)
    rows = call["a"].shape == call["x"].shape and call["a"].shape[1:] == (columns,)
    require(rows, f"a and x must have the same number of rows, and {columns} columns")
    both = {*call["functions"]} == {*facts.SIGNS}
    require(both or call.get("law") != "complement", "the call must have both functions, P and Q")


IGAMMA = Operator(
    "igamma",
    f"{__package__}.worker.operator:run",
    domains={"a": Domain(0, branch_points=[20, 200]), "x": Domain(0, branch_points=[0.5, 1, 1.1, 200])},
    functions={"P": _function(1, "igamma"), "Q": _function(-1, "igammac")},
    sixteen_bits_on=["cpu"],
    points=facts.GammaPoints,
    families=generate.FAMILIES,
    everyday=["moderate", "moderate", "peak"],
    examples=regimes.EXAMPLES,
    edges=regimes.EDGES,
)

_LAW_CALL = calls.shape(IGAMMA, _check_rows, law=one_of(judge.LAWS))
LAWS = property_of(
    IGAMMA,
    "laws",
    judge.laws,
    shrink.fewer_rows,
    _LAW_CALL,
    script=partial(script.write_derived, IGAMMA, judge.EXPRESSIONS),
    parts=lambda call: () if call["law"] == "complement" else conventions.each_function(call),
)
_DIFFERENCES_CALL = calls.shape(IGAMMA, _check_rows, upstream=Array)
DIFFERENCES = property_of(IGAMMA, "differences", judge.differences, shrink.fewer_rows, _DIFFERENCES_CALL)
FAULTING_VALUES = replace(properties(IGAMMA)["values"], name="faulting_values", marks=["faults_gpu"])

_PROPERTIES = [LAWS, DIFFERENCES, FAULTING_VALUES]
_QUANTITIES = [*judge.EXPRESSIONS, *(f"d{name}/dx beside the slope" for name in facts.SIGNS)]
_UNTIMED = subsystem(IGAMMA, _PROPERTIES, facts.FACTS, ["laws", "finite differences"], _QUANTITIES)
SUBSYSTEM = with_timing(replace(_UNTIMED, replaceable=["igamma", "igammac"]), TIMED, TIMED_FACTS)
