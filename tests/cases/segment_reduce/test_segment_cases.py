"""Generators, judges and the shrinker, with the real operator in this process."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucts.errors import BadInput
from gpucts.host import Host
from gpucts.known import entries
from gpucts.repro import codec, reproducer
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases import layouts
from gpucts_cases.kits import operator_problems as problems
from gpucts_cases.kits.timing import GrowsTooFast, TooSlow
from gpucts_cases.segment_reduce import calls, facts, judge, regimes, shrink, subsystem
from gpucts_cases.segment_reduce.generate import special, valid, values
from gpucts_cases.segment_reduce.subsystem import SUBSYSTEM
from gpucts_cases.segment_reduce.timing import TIMED
from gpucts_cases.segment_reduce.worker.reduction import run_reduction
from gpucts_cases.segment_reduce.worker.special import run_differences, run_feature
from gpucts_cases.tensors import SideEffect, add_side_effects
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES

KNOWN = {defect.id: defect for defect in entries.load(SUBSYSTEM.folder / "known.toml", SUBSYSTEM.name)}


def copied(name):
    return SideEffect(f"{name} is no longer copy-on-write", name, "lost_copy_on_write")


def modified(name):
    return SideEffect(f"{name} was modified", name, "modified")


def observe(run, call):
    tensors = {key: torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v for key, v in call.items()}
    seen = run(tensors, Host("cpu"))
    return {key: v.detach().double().numpy() if torch.is_tensor(v) else v for key, v in seen.items()}


def judged(by, call, seen, defects=()):
    verdict = Verdict(facts.of_call(call), defects)
    by(call, seen, verdict)
    return verdict


def simple(reduce, dtype, data, upstream=None):
    fmt = FORMATS[dtype]
    call = {"reduce": reduce, "dtype": dtype, "data": fmt.round(data), "lengths": np.array([len(data)])}
    return call if upstream is None else call | {"upstream": fmt.round([upstream])}


def test_the_fixed_examples_of_a_smoke_run_reach_every_coverage_goal():
    reached = set()
    for dtype in FORMATS:
        for call in valid.fixed("max", dtype, True, "smoke"):
            assert calls.flaw(call) == "none"
            if not facts.of_call(call)["free_stride"]:
                reduction = calls.reduction(call)
                reached.update(regimes.reached(call, reduction, ~reduction.forward().weak))
    assert reached == set(regimes.REGIMES)


@settings(max_examples=400)
@given(
    valid.recipes(12, 300) | valid.recipes(12, 300, kinds=values.TIGHTLY_CHECKED),
    st.sampled_from(list(IDENTITIES)),
    st.sampled_from(list(FORMATS)),
)
def test_every_recipe_gives_a_valid_call_that_its_layouts_can_hold(recipe, reduce, dtype):
    call = valid.expand(recipe, reduce, dtype, backward=True)
    assert calls.flaw(call) == "none"
    np.testing.assert_array_equal(FORMATS[dtype].round(call["data"]), call["data"])
    for name, layout in call["layouts"].items():
        np.testing.assert_array_equal(layouts.conform(call[name], layout), call[name])


def test_a_weak_result_reaches_and_counts_nothing():
    call = simple("sum", "float32", [3e38, 3e38, -3e38])
    tally = judged(judge.reduction, call, observe(run_reduction, call)).tally
    assert (tally.weak, tally.judged[judge.UNIT], dict(tally.regimes)) == (1, 0, {})


# For each witness: what it compares, a value that the defect gives, and a worse one.
CEILINGS = {
    "ties-negative-gradient": ("grad", -1, -0.75),
    "prod-gradient-range": ("grad", 0, 2e-30),
    "prod-gradient-of-infinity": ("grad", [np.nan, np.inf], [0, np.inf]),
    "prod-gradient-16-bit": ("grad", [20.875, 12.9375], [20.75, 13]),
    "product-of-others-16-bit": ("grad", [816, 0, 0], [800, 0, 0]),
    "gradient-divisor-16-bit": ("grad", 0, 0.01),
    "mean-gradient-divisor-16-bit": ("grad", 0, 0.01),
    "running-total-16-bit": ("output", 256, 0),
    "running-product-16-bit": ("output", 7552, 7424),
    "running-mean-16-bit": ("output", np.inf, 30000),
    "mean-16-bit": ("output", 0, 0.02),
    "rank-1-total-16-bit": ("output", 1024, 1008),
    "rank-1-product-16-bit": ("output", 7552, 7424),
    "rank-1-mean-total-16-bit": ("output", 256, 252),
    "rank-1-mean-16-bit": ("output", np.inf, 30000),
    "forward-copies-inputs": ("side effects", [copied("data")], [copied("data"), modified("data")]),
    "backward-copies-inputs": ("side effects", [copied("upstream")], [modified("upstream")]),
}


def witness_with(entry, quantity, value):
    """A right observation of the entry's witness, but for this value."""
    call = KNOWN[entry].witness
    reduction, backend = calls.reduction(call), KNOWN[entry].backends[0]
    seen = {"output": reduction.fmt.round(reduction.forward().value), "side effects": [], "backend": backend}
    if "upstream" in call:
        seen["grad"] = reduction.fmt.round(reduction.gradient(call["upstream"]).value)
    if quantity == "side effects":
        add_side_effects(seen, value)
    else:
        seen[quantity] = np.full(seen[quantity].shape, value)
    return call, seen


@pytest.mark.parametrize("entry", CEILINGS)
def test_a_ceiling_allows_its_cause_and_no_more(entry):
    quantity, stock, worse = CEILINGS[entry]
    as_stock, as_worse = (witness_with(entry, quantity, value) for value in (stock, worse))
    verdict = judged(judge.reduction, *as_stock, [KNOWN[entry]])
    assert (verdict.mismatches, list(verdict.tally.excused)) == ([], [entry])
    failed = judged(judge.reduction, *as_worse, list(KNOWN.values())).mismatches
    assert [mismatch.quantity for mismatch in failed] == [quantity]


# For each quantity: a problem that its known defects allow, and one that they do not.
PROBLEMS = {
    "traced shape": (
        problems.WrongTracedShape(position=0, traced=[2, 3, 2, 6], eager=[2, 3]),
        problems.WrongTracedDtype(position=0, traced="torch.int64", eager="torch.float32"),
    ),
    "traced outcome": (problems.AcceptedWithoutData(), problems.RejectedWithoutData()),
    "capture": (problems.CaptureInvalidated(error=""), problems.CaptureHitInternalAssert(error="")),
    "time": [TooSlow(ratio=ratio, allowed=1000, yardstick="") for ratio in (3700, 37000)],
    "growth of time": [GrowsTooFast(growth=growth, allowed=40) for growth in (100, 1000)],
}


def test_every_ceiling_is_shown_to_limit_something():
    for entry in (entry for entry in KNOWN.values() if entry.id not in CEILINGS and not entry.ceiling.steer):
        box = entry.region.boxes[0]
        quantity = box["quantity"].choices[0] if "quantity" in box else "exception"
        about = (TIMED.facts if entry.witness_property == TIMED.name else facts.of_call)(entry.witness)
        about |= {"mode": entry.witness.get("mode"), "tensor": "result"}
        verdict = Verdict(about, list(KNOWN.values()))
        if entry.ceiling.problem:
            allowed, worse = PROBLEMS[quantity]
            assert not verdict.fail(Mismatch(quantity, "", problem=allowed))
            assert verdict.fail(Mismatch(quantity, "", problem=worse))
        else:
            assert not verdict.fail(Mismatch(quantity, entry.ceiling.messages[0]))
        assert verdict.fail(Mismatch(quantity, "INTERNAL ASSERT FAILED"))


@pytest.mark.parametrize(
    ("fixed", "remains"),
    [
        ("running-total-16-bit", "product-of-others-16-bit"),
        ("running-total-16-bit", "rank-1-total-16-bit"),
        ("running-mean-16-bit", "mean-16-bit"),
        ("rank-1-mean-total-16-bit", "rank-1-mean-16-bit"),
        ("prod-gradient-range", "prod-gradient-of-infinity"),
        ("gradient-divisor-16-bit", "mean-gradient-divisor-16-bit"),
    ],
)
def test_a_path_that_is_fixed_is_no_longer_covered_by_its_neighbour(fixed, remains):
    assert judged(judge.reduction, *witness_with(fixed, *CEILINGS[fixed][:2]), [KNOWN[remains]]).mismatches


def test_an_expected_failure_counts_for_nothing():
    seen = witness_with("running-total-16-bit", "output", 256)
    tally = judged(judge.reduction, *seen, list(KNOWN.values())).tally
    assert (tally.results, tally.judged[judge.UNIT], dict(tally.regimes)) == (0, 0, {})


def stored(checked, call):
    return reproducer.read_call(checked, codec.encode(call))


def test_every_kind_of_generated_call_can_be_stored():
    for call in valid.fixed("prod", "bfloat16", True, "smoke"):
        stored(subsystem.REDUCTION, call)
    for seed in range(5):
        stored(subsystem.DIFFERENCES, special.differences(valid.Recipe(seed), "max"))
        for flaw in special.FLAWS:
            stored(subsystem.INVALID, special.invalid(seed, flaw, "cpu"))
        for feature in calls.FEATURES:
            stored(subsystem.FEATURE, special.feature(seed, feature, "sum"))
    for call in special.tiled(2**31, "bfloat16"):
        assert subsystem.TILED.worker(stored(subsystem.TILED, call)).memory > 10 * 2**30


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("reduction", {"unsave": True}, "unknown key 'unsave'"),
        ("reduction", {"unsafe": "false"}, "true or false"),
        ("reduction", {"dtype": "float33"}, "call.dtype"),
        ("reduction", {"data": [1, 2]}, "call.data"),
        ("reduction", {"initial": None}, "call.initial"),
        ("reduction", {"initial": 0.1}, "initial holds a value that float32 cannot represent"),
        ("reduction", {"lengths": np.array([3])}, "lengths_sum"),
        ("reduction", {"upstream": np.ones(2)}, "upstream must have the shape"),
        ("reduction", {"layouts": {"data": {"strides": [2**40], "offset": 0}}}, "far more memory"),
        ("reduction", {"layouts": {"data": {"strides": [-1], "offset": 0}}}, "strides"),
        ("reduction", {"layouts": {"data": {"strides": [0], "offset": 0}}}, "values differ"),
        ("reduction", {"layouts": {"offsets": {"strides": [1], "offset": 0}}}, "belongs to no array"),
        ("invalid", {}, "torch need not reject it"),
        ("differences", {"upstream": np.ones(1)}, "step is missing"),
        ("feature", {"feature": "x", "dtype": "float64", "step": np.ones(2)}, "call.feature"),
        ("tiled", {"tiles": 2**34}, "tiles"),
    ],
)
def test_a_call_that_was_edited_badly_is_refused(name, change, cause):
    with pytest.raises(BadInput, match=cause):
        stored(SUBSYSTEM.property_named(name), simple("sum", "float32", [1, 2]) | change)


def test_shrinking_keeps_calls_valid_and_ends_small():
    def fails(call):
        reduction = calls.reduction(call)
        return (reduction.segments.lengths >= 3).any() and (reduction.terms < 0).any()

    for seed in range(12):
        call = valid.expand(
            valid.Recipe(seed, size=9, elements=300, values="ordinary"), "sum", "float32", True
        )
        assert fails(call)
        while smaller := next(filter(fails, shrink.simpler(call, Mismatch("grad", ""))), None):
            call = smaller
            assert calls.reduction(call).forward().value.shape == call["upstream"].shape
        assert sorted(call["data"].ravel()) == [-1, 1, 1]
        assert not call["layouts"]


@pytest.mark.parametrize("reduce", ["sum", "prod", "max"])
def test_finite_differences_notice_a_gradient_that_is_slightly_off(reduce):
    call = special.differences(valid.Recipe(3), reduce)
    seen = observe(run_differences, call)
    assert not judged(judge.differences, call, seen).mismatches
    assert judged(judge.differences, call, seen | {"grad": seen["grad"] * (1 + 1e-7)}).mismatches


@pytest.mark.parametrize("feature", ["forward_mode", "second_derivative"])
@pytest.mark.parametrize("reduce", ["mean", "prod", "max"])
def test_a_feature_that_torch_gains_is_checked(feature, reduce, monkeypatch):
    def differentiable(data, name, lengths=None, offsets=None, axis=0, unsafe=False):
        rows, bounds = data.flatten(0, len(leading)).unflatten(0, (-1, data.shape[axis])), calls.offsets(call)
        combine = {"mean": torch.mean, "prod": torch.prod, "max": torch.amax}[name]
        parts = [
            combine(row[start:stop], 0)
            for row, cuts in zip(rows, bounds.reshape(-1, bounds.shape[-1]), strict=True)
            for start, stop in itertools.pairwise(cuts)
        ]
        return torch.stack(parts).reshape(*leading, -1, *parts[0].shape)

    monkeypatch.setattr(torch, "segment_reduce", differentiable)
    for seed in range(4):
        call = special.feature(seed, feature, reduce)
        leading = call["data"].shape[: calls.axis(call)]
        seen = observe(run_feature, call)
        assert not judged(judge.feature, call, seen).mismatches
        assert judged(judge.feature, call, seen | {"result": seen["result"] + 1e-6}).mismatches


@pytest.mark.parametrize("flaw", special.FLAWS)
def test_an_invalid_call_that_gets_a_result_fails(flaw):
    call = special.invalid(0, flaw, "cpu")
    assert calls.describe(call).startswith("segment_reduce")
    for outcome, fails in (("a result", True), ("an exception", False)):
        assert bool(judged(judge.invalid, call, {"outcome": outcome, "side effects": []}).mismatches) == fails


def test_no_call_lets_the_free_stride_defect_write_outside_the_gradient():
    recipes = [
        valid.Recipe(seed, rank=3, axis=1, lengths=(1,), layout=("free_stride",)) for seed in range(60)
    ]
    excesses = {calls.excess_stride(valid.expand(r, "sum", "float32", True), "data") for r in recipes}
    assert min(excesses) < 0 == max(excesses)
