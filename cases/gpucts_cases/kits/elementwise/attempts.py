"""Invalid calls get an exception. A feature that torch may lack is refused cleanly, or right."""

import numpy as np

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.kits import operators
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_cases.kits.shapes import require
from gpucts_reference.formats import FORMATS
from gpucts_reference.interval import Interval

_STEP = 2.0**-16
_DERIVATIVE_TOLERANCE = 1e-6
"""As a share of the declared derivatives. A central difference with that step is far nearer."""


BY_SHAPE_OR_TYPE = (
    "unequal_shapes",
    "integer_out",
    "in_place_grows",
    "in_place_integer",
    "integers",
    "complex",
)


def invalid(operator: Operator) -> list[str]:
    several, into, in_place = len(operator.domains) > 1, "out" in operator.forms, "in_place" in operator.forms
    return [
        *["unequal_shapes"] * several,
        *["integer_out", "expanded_out", "overlapping_out"] * into,
        *["in_place_grows"] * (several and in_place),
        *["in_place_integer"] * in_place,
    ]


def optional(operator: Operator) -> list[str]:
    scalars = [f"{kind}_{name}" for kind in ("number", "host_scalar") for name in operator.domains]
    return [
        *scalars * (len(operator.domains) > 1),
        *("integers", "complex", "float16", "bfloat16"),
        *(f"derivative_in_{name}" for name in operator.domains if name not in operator.differentiable),
        *["second_derivative", "forward_mode"] * bool(operator.differentiable),
    ]


def check(operator: Operator, call: Call) -> None:
    require(
        call.keys() - {"mode"} == {"functions", "dtype", "attempt", *operator.domains},
        "an attempt takes no options",
    )
    require(len(call["functions"]) == 1 and call["dtype"] == "float64", "it takes one function, in float64")
    for values in (call[name] for name in operator.domains):
        vector = values.ndim == 1 and values.size >= 3 and values.shape == operator.shape(call)
        require(vector and np.isfinite(values).all(), "each argument is 3 or more finite numbers")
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
    right, inputs = _right(operator, call), {name: call[name] for name in operator.domains}
    if attempt == "complex":  # it has a value outside the real domain too
        right = right.or_anything(np.isnan(right.value))
    verdict.within("result", seen["result"], right, inputs=inputs)


@np.errstate(all="ignore")
def _right(operator: Operator, call: Call) -> Interval:
    attempt, (function,) = call["attempt"], call["functions"]
    if "derivative" not in attempt and attempt != "forward_mode":
        dtype = attempt if attempt in FORMATS else "float32" if attempt == "integers" else call["dtype"]
        return operator.points(operator, call | {"dtype": dtype}).result(function)[0]
    declared, name = operator.functions[function], attempt.partition("derivative_in_")[2]
    name = name or operator.differentiable[-1]
    formula = declared.derivatives[name] if attempt == "second_derivative" else declared.value
    step = _STEP * min(1, operator.domains[name].high - operator.domains[name].low)
    below, here, above = (
        [call[other].astype(np.longdouble) + move * (other == name) for other in operator.domains]
        for move in (-step, 0, step)
    )
    right = (formula(*above) - formula(*below)) / (2 * step)
    scale = sum(np.abs(derivative(*here)) for derivative in declared.derivatives.values())
    scale = np.where(scale, scale, np.abs(right))
    tolerance = _DERIVATIVE_TOLERANCE * scale + 32 * np.spacing(np.abs(formula(*here))) / step
    return Interval.between(right, right - tolerance, right + tolerance).or_anything(~np.isfinite(tolerance))
