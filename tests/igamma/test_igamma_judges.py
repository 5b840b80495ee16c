"""The judges, on results made from the reference and then spoiled. No torch is involved."""

import numpy as np
import pytest

from gpucts import known
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases.igamma import calls, facts, generate, laws, points, regimes
from gpucts_cases.igamma.subsystem import ATTEMPT, DIFFERENCES, LAWS, SUBSYSTEM, VALUES
from gpucts_reference.formats import FORMATS
from gpucts_reference.igamma import evaluate

KNOWN = {defect.id: defect for defect in known.load(SUBSYSTEM.folder / known.FILE_NAME, "igamma")}
ON_CPU = [defect for defect in KNOWN.values() if "cpu" in defect.backends]


@np.errstate(all="ignore")
def perfect(call):
    """What a correctly rounding device would observe."""
    at, number, seen = evaluate(call["a"], call["x"]), FORMATS[call["dtype"]], {"side effects": []}
    for function, value, sign in (("P", at.p, 1), ("Q", at.q, -1)):
        seen[function] = number.round(value)
        seen[f"d{function}/dx"] = number.round(sign * at.density * call.get("upstream", 1))
        seen[f"type of {function}"] = seen[f"type of d{function}/dx"] = call["dtype"]
    return seen


def judged(checked, call, seen, entries=()):
    verdict = Verdict(checked.facts(call), entries)
    checked.judge(call, seen, verdict)
    return verdict


def wrong(*arguments):
    return [mismatch.quantity for mismatch in judged(*arguments).mismatches]


def one_point(dtype, a, x):
    call = generate.at_points(dtype, [a], [x])
    return call | {"upstream": np.ones_like(call["a"])}


@pytest.mark.parametrize("dtype", FORMATS)
def test_correct_rounding_passes_everywhere_and_is_mostly_judged_strongly(dtype):
    call = generate.sampled(dtype, list(points.FAMILIES), 20_000, 1)
    verdict = judged(VALUES, call, perfect(call))
    assert not verdict.mismatches
    assert verdict.tally.judged["points"] > 19_000
    for law in laws.LAWS:
        call = generate.for_law(law, dtype, 1)
        assert not wrong(LAWS, call, perfect(call))


@pytest.mark.parametrize("quantity", ["P", "Q", "dP/dx", "dQ/dx"])
@pytest.mark.parametrize(("dtype", "steps"), [("float64", 300), ("float32", 300), ("bfloat16", 2)])
def test_a_small_error_fails_although_known_defects_are_granted(quantity, dtype, steps):
    call = one_point(dtype, 1.5, 1.25)
    seen = perfect(call)
    seen[quantity] = seen[quantity] * (1 + steps * FORMATS[dtype].eps)
    entries = [entry for entry in ON_CPU if entry.id != "gradient-in-16-bits"]
    assert wrong(VALUES, call, seen, entries) == [quantity]


@pytest.mark.parametrize(
    ("entry", "dtype", "a", "x", "quantity", "stock", "worse"),
    [
        ("float32-pi", "float64", 21, 21, "P", 0.52902563573, 0.5290256351),
        ("series-cut-short", "float64", 1e8, 99950000, "P", 1.8631e-7, 1.8e-7),
        ("series-cut-short", "float64", 1e8, 99950000, "P", 1.8631e-7, 2.855e-7),
        ("power-underflows", "float32", 197.472427, 120.673653, "P", 1.0519e-10, 2e-10),
        ("tiny-a-loses-q", "float32", 1.16381807e-6, 0.590302229, "Q", 5.2295e-7, 4.9e-7),
        ("tiny-a-loses-q", "bfloat16", 1.013279e-06, 0.013366699, "Q", 3.8445e-6, 3.8743e-6),
        (
            "fraction-drifts",
            "float64",
            1.09009696468104,
            1.1020230830638846,
            "P",
            0.630917173767083,
            0.63091717376705,
        ),
        ("tiny-a-through-log", "float64", 1e-300, 0.5, "P", 1 + 8e-14, 1 + 3e-13),
        ("subnormal-a", "float64", 1e-310, 1e-310, "P", 0, 0.5),
        ("huge-a-overflows", "float32", 1e38, 100, "P", np.nan, 1),
        ("nan-swallowed", "float32", np.nan, 0, "P", 0, 0.5),
        ("gradient-nan-at-ends", "float32", 1, 0, "dP/dx", np.nan, 0),
        ("gradient-cancels", "float32", 1000, 1000, "dP/dx", 0.01262, 0.0127),
        ("gradient-in-16-bits", "float16", 2, 2, "dP/dx", 0.2712, 0.28),
    ],
)
def test_a_ceiling_admits_the_defect_and_nothing_much_worse(entry, dtype, a, x, quantity, stock, worse):
    call = one_point(dtype, a, x)
    as_stock, as_worse = (perfect(call) | {quantity: np.array([value])} for value in (stock, worse))
    assert wrong(VALUES, call, as_stock) == [quantity]
    assert not wrong(VALUES, call, as_stock, [KNOWN[entry]])
    assert wrong(VALUES, call, as_worse, ON_CPU) == [quantity]


def test_weak_points_add_to_no_total_and_reach_no_regime():
    call = one_point("float32", 1e10, 1e10)
    tally = judged(VALUES, call, perfect(call)).tally
    assert not tally.judged["points"]
    assert not tally.regimes.keys() & regimes.EXAMPLES.keys()


@pytest.mark.parametrize("regime", regimes.EXAMPLES)
def test_each_example_lies_in_its_regime(regime):
    call = one_point("float64", *regimes.EXAMPLES[regime])
    assert judged(VALUES, call, perfect(call)).tally.regimes[regime]


def test_seams_are_straddled_to_the_last_place():
    call = generate.sampled("float32", ["seams"], 30_000, 0)
    for name, seam in (("a", 20), ("a", 200), ("x", 0.5), ("x", 1), ("x", 1.1), ("x", 200)):
        steps = call[name].view(np.int32) - np.float32(seam).view(np.int32)
        assert 0 in steps
        assert np.isin(steps, (-1, -2)).any()
        assert np.isin(steps, (1, 2)).any()


@pytest.mark.parametrize(
    ("law", "quantity"),
    [
        ("range", "range of P"),
        ("complement", "P + Q"),
        ("monotone", "wrong-way step of P"),
        ("recurrence", "step of P in a"),
    ],
)
def test_each_law_can_fail(law, quantity):
    call = generate.for_law(law, "float64", 0)
    seen = perfect(call)
    seen["P"][:, 0] *= 1 + 1e-12
    assert wrong(LAWS, call, seen, ON_CPU) == [quantity]


def test_finite_differences_see_a_gradient_that_is_slightly_off():
    call = generate.for_differences(0)
    seen = perfect(call)
    assert not wrong(DIFFERENCES, call, seen)
    seen["dQ/dx"] *= 1 + 1e-5
    assert wrong(DIFFERENCES, call, seen, ON_CPU) == ["dQ/dx beside the slope"]


def test_the_gradient_of_a_broadcast_x_is_the_sum():
    call = generate.at_points("float32", [[1], [2], [3]], [1, 2])
    seen = perfect(call)
    seen |= {"dP/dx": seen["dP/dx"].sum(0), "dQ/dx": seen["dQ/dx"].mean(0)}
    assert wrong(VALUES, call, seen, ON_CPU) == ["summed dQ/dx"]


@pytest.mark.parametrize(
    ("attempt", "seen", "failures"),
    [
        ("unequal_shapes", {"outcome": "a result", "result": np.zeros(9)}, ["outcome"]),
        ("integers", {"outcome": "an exception", "message": "not implemented for 'Long'"}, []),
        ("integers", {"outcome": "an exception", "message": "INTERNAL ASSERT FAILED"}, ["refusal"]),
        ("forward_mode", {"outcome": "a result", "result": np.zeros(9)}, ["result"]),
    ],
)
def test_refusals(attempt, seen, failures):
    assert wrong(ATTEMPT, generate.attempt(attempt, "P"), seen | {"side effects": []}) == failures


def test_a_derivative_in_a_is_accepted_if_right():
    # ∂P/∂a at a = 1 is −e^-x (ln x + γ) − E1(x).
    call = generate.attempt("derivative_in_a", "P") | {"a": np.ones(1), "x": np.ones(1)}
    right = np.array([-np.euler_gamma / np.e - 0.21938393439552029])
    assert not wrong(ATTEMPT, call, {"outcome": "a result", "result": right, "side effects": []})


@pytest.mark.parametrize("form", calls.FORMS)
def test_shrinking_ends_at_one_plain_element(form):
    call = generate.shaped("float32", form, {"a": [3, 70], "x": [3, 70]}, {"x": ["sliced", "offset"]})
    while smaller := next(calls.simpler(call, Mismatch("P", "")), None):
        call = smaller
    assert call.keys() == {"functions", "dtype", "a", "x"}
    assert facts.of_call(call)["size"] == 1
