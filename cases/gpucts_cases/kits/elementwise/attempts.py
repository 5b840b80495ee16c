"""Checks attempts: calls that torch must reject, and features that it may reject or else must get right."""

import numpy as np

from gpucts.host import Call, Observation
from gpucts.subsystem import Array
from gpucts.verdict import Verdict
from gpucts_cases.kits import operators
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_cases.kits.shapes import require
from gpucts_reference.formats import FORMATS
from gpucts_reference.interval import Interval

_DIFFERENCE_STEP = 2.0**-16
_DERIVATIVE_TOLERANCE = 1e-6
"""Relative to the declared derivatives. A central difference with that step is far more accurate."""


BY_SHAPE_OR_TYPE = (
    "unequal_shapes",
    "integer_out",
    "in_place_grows",
    "in_place_integer",
    "integers",
    "complex",
)
"""The attempts that can be rejected from shapes and dtypes alone, and so on meta tensors too."""


def invalid(operator: Operator) -> list[str]:
    """Returns the names of the invalid calls that can be made of this operator."""
    several_arguments = len(operator.domains) > 1
    names = []
    if several_arguments:
        names.append("unequal_shapes")
    if "out" in operator.forms:
        names += ["integer_out", "expanded_out", "overlapping_out"]
    if "in_place" in operator.forms:
        if several_arguments:
            names.append("in_place_grows")
        names.append("in_place_integer")
    return names


def optional(operator: Operator) -> list[str]:
    """Returns the names of the features that torch may lack for this operator."""
    names = []
    if len(operator.domains) > 1:
        names += [f"{kind}_{name}" for kind in ("number", "host_scalar") for name in operator.domains]
    names += ["integers", "complex", "float16", "bfloat16"]
    names += [f"derivative_in_{name}" for name in operator.domains if name not in operator.differentiable]
    if operator.differentiable:
        names += ["second_derivative", "forward_mode"]
    return names


def is_derivative(attempt: str) -> bool:
    return "derivative" in attempt or attempt == "forward_mode"


def check(operator: Operator, call: Call) -> None:
    """Raises ValueError if a stored attempt is malformed."""
    require(
        call.keys() - {"mode"} == {"functions", "dtype", "attempt", *operator.domains},
        "an attempt takes no options",
    )
    require(
        len(call["functions"]) == 1 and call["dtype"] == "float64",
        "an attempt takes one function, in float64",
    )
    for values in (call[name] for name in operator.domains):
        vector = values.ndim == 1 and values.size >= 3 and values.shape == operator.shape(call)
        require(
            vector and np.isfinite(values).all(), "each argument must be a vector of 3 or more finite numbers"
        )
        require(call["attempt"] != "integers" or (values % 1 == 0).all(), "integers must be whole numbers")


def judge(operator: Operator, call: Call, seen: Observation, verdict: Verdict) -> None:
    attempt, required = call["attempt"], call["attempt"] in invalid(operator)
    operators.judge_side_effects(seen, verdict)
    operators.judge_refusal(seen, verdict, required=required)
    if required:
        return
    question = f"{operator.name} {attempt}"
    if "result" not in seen:
        verdict.record(question, "refused")
        return
    with verdict.aside():  # once it is accepted, only right values make a pass
        verdict.record(question, "accepted")
    if is_derivative(attempt):
        allowed = _allowed_derivative(operator, call)
    else:
        allowed = _allowed_values(operator, call)
    inputs = {name: call[name] for name in operator.domains}
    verdict.within("result", seen["result"], allowed, inputs=inputs)


@np.errstate(all="ignore")
def _allowed_values(operator: Operator, call: Call) -> Interval:
    attempt, (function,) = call["attempt"], call["functions"]
    dtype = call["dtype"]
    if attempt in FORMATS:
        dtype = attempt
    elif attempt == "integers":  # they are promoted to the default dtype
        dtype = "float32"
    allowed, _ = operator.points(operator, call | {"dtype": dtype}).result(function)
    if attempt == "complex":  # a complex function has values where the real one is NaN
        return allowed.or_anything(np.isnan(allowed.value))
    return allowed


@np.errstate(all="ignore")
def _allowed_derivative(operator: Operator, call: Call) -> Interval:
    """Estimates the attempted derivative by a central difference of the declared formula."""
    attempt, (function,) = call["attempt"], call["functions"]
    declared = operator.functions[function]
    name = attempt.partition("derivative_in_")[2] or operator.differentiable[-1]
    formula = declared.derivatives[name] if attempt == "second_derivative" else declared.value
    step = _DIFFERENCE_STEP * min(1, operator.domains[name].high - operator.domains[name].low)

    def arguments(shift: float) -> list[Array]:
        shifts = {name: shift}
        return [call[other].astype(np.longdouble) + shifts.get(other, 0) for other in operator.domains]

    here = arguments(0)
    slope = (formula(*arguments(step)) - formula(*arguments(-step))) / (2 * step)
    scale = sum(np.abs(derivative(*here)) for derivative in declared.derivatives.values())
    scale = np.where(scale, scale, np.abs(slope))
    tolerance = _DERIVATIVE_TOLERANCE * scale + 32 * np.spacing(np.abs(formula(*here))) / step
    return Interval.between(slope, slope - tolerance, slope + tolerance).or_anything(~np.isfinite(tolerance))
