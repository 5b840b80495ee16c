"""Invalid calls get an exception. A feature that torch may lack is refused cleanly, or right."""

import numpy as np

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.igamma.judges import SIGNS
from gpucts_reference.formats import FORMATS
from gpucts_reference.igamma import evaluate
from gpucts_reference.igamma_allowed import Allowed
from gpucts_reference.interval import Interval

INVALID = (
    "unequal_shapes", "integer_out", "expanded_out", "overlapping_out", "in_place_grows", "in_place_integer",
)  # fmt: skip

FEATURES = (
    "number_a", "number_x", "host_scalar_a", "host_scalar_x", "integers", "complex", "float16", "bfloat16",
    "derivative_in_a", "second_derivative", "forward_mode",
)  # fmt: skip

_STEP = 2.0**-16
_DERIVATIVE_TOLERANCE = 1e-6
"""As a share of the density. A central difference with that step is a thousand times nearer."""


def judge(call: Call, observation: Observation, verdict: Verdict) -> None:
    attempt, (function,) = call["attempt"], call["functions"]
    verdict.equal("side effects", observation["side effects"], [])
    if attempt in INVALID:
        verdict.equal("outcome", observation["outcome"], "an exception")
    else:
        verdict.record(f"igamma {attempt}", "refused" if "message" in observation else "accepted")
    if "message" in observation:
        message = observation["message"]
        clean = "INTERNAL ASSERT" not in message
        verdict.expect("refusal", clean, f"not a clean one: {message}", at=("message",), got=message)
    elif attempt in FEATURES:
        inputs = {name: call[name] for name in "ax"}
        verdict.within("result", observation["result"], _right(call, function), inputs=inputs)


def _right(call: Call, function: str) -> Interval:
    a, x, attempt = call["a"], call["x"], call["attempt"]
    at = evaluate(a, x)
    if attempt == "derivative_in_a":
        above, below = evaluate(a + _STEP, x), evaluate(a - _STEP, x)
        derivative = np.where(x < a, above.p - below.p, below.q - above.q) / (2 * _STEP)
    elif attempt == "second_derivative":
        derivative = at.density * ((a - 1) / x - 1)
    elif attempt == "forward_mode":
        derivative = at.density
    else:
        number = FORMATS.get(attempt, FORMATS["float32" if attempt == "integers" else call["dtype"]])
        return Allowed(at, number).probability(upper=function == "Q")
    right, tolerance = SIGNS[function] * derivative, _DERIVATIVE_TOLERANCE * at.density
    return Interval.between(right, right - tolerance, right + tolerance)
