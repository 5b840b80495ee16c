"""Tests igamma's checks on results that are made from the reference and then corrupted. No torch is used."""

import numpy as np
import pytest

from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.regions import LazyFacts
from gpucts.repro import codec, reproducer
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases.igamma import regimes
from gpucts_cases.igamma.generate import for_differences, for_law
from gpucts_cases.igamma.judge import LAWS as LAW_NAMES
from gpucts_cases.igamma.subsystem import DIFFERENCES, IGAMMA, LAWS, SUBSYSTEM
from gpucts_cases.kits import operator_problems as problems
from gpucts_cases.kits.elementwise import families, generate
from gpucts_reference.formats import FORMATS
from gpucts_reference.igamma import evaluate

VALUES, ATTEMPT, TILED = map(SUBSYSTEM.property_named, ("values", "attempt", "tiled"))
KNOWN = {defect.id: defect for defect in entries.load(SUBSYSTEM.folder / entries.FILE_NAME, "igamma")}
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
    call = generate.at_points(IGAMMA, dtype, [a], [x])
    return call | {"upstream": np.ones_like(call["a"])}


@pytest.mark.parametrize("dtype", FORMATS)
def test_correct_rounding_passes_everywhere_and_is_mostly_checked_tightly(dtype):
    call = generate.sampled(IGAMMA, dtype, [*families.of(IGAMMA)], 20_000, 1)
    verdict = judged(VALUES, call, perfect(call))
    assert not verdict.mismatches
    assert verdict.tally.judged["points"] > 19_000
    for law in LAW_NAMES:
        call = for_law(IGAMMA, law, dtype, 1)
        assert not wrong(LAWS, call, perfect(call))


@pytest.mark.parametrize("quantity", ["P", "Q", "dP/dx", "dQ/dx"])
@pytest.mark.parametrize(("dtype", "steps"), [("float64", 300), ("float32", 300), ("bfloat16", 2)])
def test_a_small_error_fails_although_known_defects_are_active(quantity, dtype, steps):
    call = one_point(dtype, 1.5, 1.25)
    seen = perfect(call)
    seen[quantity] = seen[quantity] * (1 + steps * FORMATS[dtype].eps)
    entries = [entry for entry in ON_CPU if entry.id != "gradient-in-16-bits"]
    assert wrong(VALUES, call, seen, entries) == [quantity]


NAN, INF = np.nan, np.inf
# An entry, a point in its region, what is compared, what the defect gives there, and a worse value.
CEILINGS = [
    ("float32-pi", "float64", 21, 21, "P", 0.52902563573, 0.5290256351),
    ("ten-place-pi", "float64", 21, 21, "P", 0.5290256361327051, 0.529025636134),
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
        0.630917173767,
    ),
    ("tiny-a-through-log", "float64", 1e-300, 0.5, "P", 1 + 8e-14, 1 + 3e-13),
    ("subnormal-a", "float64", 1e-310, 1e-310, "P", 0, 0.5),
    ("subnormal-a-cut-off", "float64", 1e-310, 0.5, "P", 0, 0.5),
    ("huge-a-overflows", "float32", 1e38, 100, "P", NAN, 1),
    ("nan-swallowed", "float32", NAN, 0, "P", 0, 1),
    ("nan-swallowed-by-infinite-x", "float32", NAN, INF, "P", 1, 0),
    ("nan-swallowed-by-infinite-a", "float32", INF, NAN, "P", 0, 1),
    ("q-nan-swallowed", "float32", NAN, 0, "Q", 1, 0),
    ("q-nan-swallowed-by-infinite-x", "float32", NAN, INF, "Q", 0, 1),
    ("q-nan-swallowed-by-infinite-a", "float32", INF, NAN, "Q", 1, 0),
    ("gradient-nan-at-ends", "float32", 1, 0, "dP/dx", NAN, 0),
    ("gradient-nan-at-infinite-x", "float32", 2, INF, "dQ/dx", NAN, 1),
    ("gradient-nan-at-infinite-a", "float32", INF, 2, "dP/dx", NAN, 1),
    ("gradient-of-huge-a", "float32", 1e38, 100, "dP/dx", NAN, -1),
    ("gradient-cancels", "float32", 1000, 1000, "dP/dx", 0.01262, 0.0127),
    ("gradient-in-16-bits", "float16", 2, 2, "dP/dx", 0.2712, 0.28),
]


@pytest.mark.parametrize(("entry", "dtype", "a", "x", "quantity", "stock", "worse"), CEILINGS)
def test_a_ceiling_admits_the_defect_and_nothing_much_worse(entry, dtype, a, x, quantity, stock, worse):
    call = one_point(dtype, a, x)
    as_stock, as_worse = (perfect(call) | {quantity: np.array([value])} for value in (stock, worse))
    assert wrong(VALUES, call, as_stock) == [quantity]
    assert not wrong(VALUES, call, as_stock, [KNOWN[entry]])
    backend = KNOWN[entry].backends[0]
    assert wrong(VALUES, call, as_worse, [e for e in KNOWN.values() if backend in e.backends]) == [quantity]


WITNESS_CEILINGS = [
    ("outside-unit-interval", "P", 1 + 2**-22, 1.001),
    ("negative-q", "Q", -2e-8, -1e-6),
    ("gradient-of-narrow-a", "dP/dx", 0.09022351985270671, 0.0903),
]


@pytest.mark.parametrize(("entry", "quantity", "stock", "worse"), WITNESS_CEILINGS)
def test_a_ceiling_limits_its_witness(entry, quantity, stock, worse):
    checked, call = SUBSYSTEM.property_named(KNOWN[entry].witness_property), KNOWN[entry].witness
    as_stock, as_worse = (perfect(call) | {quantity: np.full(call["x"].shape, v)} for v in (stock, worse))
    assert judged(checked, call, as_stock, ON_CPU).tally.excused[entry]
    assert not wrong(checked, call, as_stock, ON_CPU)
    assert wrong(checked, call, as_worse, ON_CPU)


# For each quantity: a problem that its known defects allow, and one that they do not.
PROBLEMS = {
    "traced strides": (
        problems.WrongTracedStrides(position=0, traced=[2, 1], eager=[1, 2]),
        problems.WrongTracedShape(position=0, traced=[4], eager=[2, 2]),
    ),
    "traced outcome": (problems.AcceptedWithoutData(), problems.RejectedWithoutData()),
}


def test_every_ceiling_is_shown_to_limit_something():
    for entry in map(KNOWN.get, KNOWN.keys() - {entry for entry, *_ in CEILINGS + WITNESS_CEILINGS}):
        checked, call = SUBSYSTEM.property_named(entry.witness_property), entry.witness
        if "again_in" in call:
            quantity = f"d2P/dxd{call['again_in']}"
            assert not wrong(checked, call, {quantity: np.array([np.nan])}, ON_CPU)
            assert wrong(checked, call, {quantity: np.array([5.0])}, ON_CPU)
        elif entry.id.startswith("generated-code"):
            flushed, halved = (
                perfect(call) | {"results": 2, "dP/dx": share * perfect(call)["dP/dx"]} for share in (0, 0.5)
            )
            assert wrong(checked, call, flushed)
            assert not wrong(checked, call, flushed, [entry])
            assert wrong(checked, call, halved, [entry])
            assert wrong(checked, call | {"mode": "aot_eager"}, flushed, [entry])
        elif not entry.ceiling.steer:
            (quantity,) = entry.region.boxes[0]["quantity"].choices
            verdict = Verdict(checked.facts(call), list(KNOWN.values()))
            if entry.ceiling.problem:
                allowed, worse = PROBLEMS[quantity]
                assert not verdict.fail(Mismatch(quantity, "", problem=allowed))
                assert verdict.fail(Mismatch(quantity, "", problem=worse))
            else:
                assert not verdict.fail(Mismatch(quantity, entry.ceiling.messages[0]))
            assert verdict.fail(Mismatch(quantity, "INTERNAL ASSERT FAILED"))


def test_an_expected_failure_counts_for_nothing():
    call = generate.forward(IGAMMA, "float64", [1e-310], [1e-310]) | {"functions": ["P"]}
    tally = judged(VALUES, call, perfect(call) | {"P": np.zeros(1)}, ON_CPU).tally
    assert (tally.results, tally.judged["points"], dict(tally.regimes)) == (0, 0, {})


def test_weak_points_add_to_no_total_and_reach_no_coverage_goal():
    call = one_point("float32", 1e10, 1e10)
    tally = judged(VALUES, call, perfect(call)).tally
    assert not tally.judged["points"]
    assert not tally.regimes.keys() & regimes.EXAMPLES.keys()


@pytest.mark.parametrize("regime", regimes.EXAMPLES)
def test_each_example_meets_its_coverage_goal(regime):
    call = one_point("float64", *regimes.EXAMPLES[regime])
    assert judged(VALUES, call, perfect(call)).tally.regimes[regime]


def test_seams_are_straddled_to_the_last_place():
    call = generate.sampled(IGAMMA, "float32", ["seams"], 30_000, 0)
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
    call = for_law(IGAMMA, law, "float64", 0)
    seen = perfect(call)
    seen["P"][:, 0] *= 1 + 1e-12
    assert wrong(LAWS, call, seen, ON_CPU) == [quantity]


def test_finite_differences_see_a_gradient_that_is_slightly_off():
    call = for_differences(IGAMMA, 0)
    seen = perfect(call)
    assert not wrong(DIFFERENCES, call, seen)
    seen["dQ/dx"] *= 1 + 1e-5
    assert wrong(DIFFERENCES, call, seen, ON_CPU) == ["dQ/dx beside the slope"]


def test_the_gradient_of_a_broadcast_x_is_the_sum():
    call = generate.at_points(IGAMMA, "float32", [[1], [2], [3]], [1, 2])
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
    assert wrong(ATTEMPT, generate.attempt(IGAMMA, attempt, "P"), seen | {"side effects": []}) == failures


def test_a_derivative_in_a_is_accepted_if_right():
    # ∂P/∂a at a = 1 is −e^-x (ln x + γ) − E1(x).
    call = generate.attempt(IGAMMA, "derivative_in_a", "P") | {"a": np.ones(1), "x": np.ones(1)}
    right = np.array([-np.euler_gamma / np.e - 0.21938393439552029])
    assert not wrong(ATTEMPT, call, {"outcome": "a result", "result": right, "side effects": []})


@pytest.mark.parametrize("form", IGAMMA.forms)
def test_shrinking_ends_at_one_plain_element(form):
    call = generate.shaped(IGAMMA, "float32", form, {"a": [3, 70], "x": [3, 70]}, {"x": ["sliced", "offset"]})
    while smaller := next(VALUES.simpler(call, Mismatch("P", "")), None):
        call = smaller
    assert call.keys() == {"functions", "dtype", "a", "x"}
    assert VALUES.facts(call)["size"] == 1


def stored(checked, call):
    return reproducer.read_call(checked, codec.encode(call))


def test_every_kind_of_generated_call_can_be_stored_also_when_shrunk():
    shaped = [call for form in IGAMMA.forms for call in generate.shape_examples(IGAMMA, "float16", form)]
    mixes = generate.type_mixes(IGAMMA, FORMATS)
    mixed = [generate.mixed(IGAMMA, types, scalar, 0) for types in mixes for scalar in (None, "a", "x")]
    for call in [*shaped, *mixed, generate.wider_out(IGAMMA)]:
        stored(VALUES, call)
    for call in [*shaped[::7], *mixed[::7], generate.wider_out(IGAMMA)]:
        index = (0,) * len(IGAMMA.shape(call)) * all(IGAMMA.shape(call))
        for smaller in VALUES.simpler(call, Mismatch("P", "", index=index)):
            stored(VALUES, smaller)
    for law in LAW_NAMES:
        stored(LAWS, for_law(IGAMMA, law, "float32", 0))
    stored(DIFFERENCES, for_differences(IGAMMA, 0))
    stored(ATTEMPT, generate.attempt(IGAMMA, "integers", "Q"))
    assert TILED.worker(stored(TILED, generate.tiled(IGAMMA, "float32", 2**31))).memory > 24 * 2**30


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("values", {"repaet": True}, "unknown key 'repaet'"),
        ("values", {"repeat": "false"}, "true or false"),
        ("values", {"dtype": "float33"}, "call.dtype"),
        ("values", {"functions": ["R"]}, "call.functions"),
        ("values", {"form": "inplace"}, "call.form"),
        ("values", {"x": np.ones(2)}, "broadcast"),
        ("values", {"x": np.ones((2**14, 1)), "a": np.ones(2**14)}, "more than"),
        ("values", {"upstream": np.ones(1)}, "upstream must have the shape"),
        ("values", {"upstream": np.ones(3), "form": "out"}, "has no gradient"),
        ("values", {"types": {"a": "float64"}}, "promote"),
        ("values", {"layouts": {"x": {"strides": [2**40], "offset": 0}}}, "far more memory"),
        ("values", {"layouts": {"x": {"strides": [1, 1], "offset": 0}}}, "2 strides for 1 dimensions"),
        ("values", {"form": "out", "layouts": {"out": {"strides": [0], "offset": 0}}}, "one place"),
        ("attempt", {"attempt": "x"}, "call.attempt"),
        ("laws", {"law": "monotone"}, "2 columns"),
        ("differences", {}, "upstream is missing"),
        ("tiled", {"tiles": 2**34}, "tiles"),
    ],
)
def test_a_call_that_was_edited_badly_is_refused(name, change, cause):
    call = generate.forward(IGAMMA, "float32", [1, 2, 3], [1, 2, 3])
    with pytest.raises(BadInput, match=cause):
        stored(SUBSYSTEM.property_named(name), call | change)


@pytest.mark.parametrize(
    ("dtype", "offsets", "mode", "steered"),
    [
        ("float64", {"upstream": 1}, "reduce_overhead", True),
        ("float32", {"upstream": 2}, "reduce_overhead", True),
        ("float64", {"upstream": 2}, "reduce_overhead", False),
        ("float64", {"x": 1}, "reduce_overhead", False),
        ("float64", {"upstream": 1}, "inductor", False),
    ],
)
def test_only_a_misaligned_upstream_is_kept_from_a_compiled_capture(dtype, offsets, mode, steered):
    laid = {name: {"strides": [1], "offset": offset} for name, offset in offsets.items()}
    call = generate.at_points(IGAMMA, dtype, [1, 2], [3, 4]) | {"layouts": laid, "mode": mode}
    defect = KNOWN["misaligned-upstream-crashes"]
    assert defect.region.holds(LazyFacts(VALUES.facts(call))).any() == steered
    assert "faults_gpu" in SUBSYSTEM.property_named(defect.witness_property).marks
