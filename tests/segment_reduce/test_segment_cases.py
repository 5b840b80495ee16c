"""Generators, judges and the shrinker, with the real operator in this process."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucts import known
from gpucts.host import Host
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases import layouts
from gpucts_cases.segment_reduce import (
    calls,
    device,
    device_special,
    facts,
    generate,
    generate_special,
    judges,
    regimes,
    shrink,
    values,
)
from gpucts_cases.segment_reduce.subsystem import SUBSYSTEM
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES

KNOWN = known.load(SUBSYSTEM.folder / "known.toml", SUBSYSTEM.name)


def observe(run, call):
    tensors = {key: torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v for key, v in call.items()}
    seen = run(tensors, Host("cpu"))
    return {key: v.detach().double().numpy() if torch.is_tensor(v) else v for key, v in seen.items()}


def judged(judge, call, seen, defects=()):
    verdict = Verdict(facts.of_call(call), defects)
    judge(call, seen, verdict)
    return verdict


def simple(reduce, dtype, data, upstream=None):
    fmt = FORMATS[dtype]
    call = {"reduce": reduce, "dtype": dtype, "data": fmt.round(data), "lengths": np.array([len(data)])}
    return call if upstream is None else call | {"upstream": fmt.round([upstream])}


def test_the_fixed_examples_of_a_smoke_run_reach_every_regime():
    reached = set()
    for dtype in FORMATS:
        for call in generate.fixed("max", dtype, True, "smoke"):
            assert calls.flaw(call) == "none"
            if not facts.of_call(call)["free_stride"]:
                reduction = calls.reduction(call)
                reached.update(regimes.reached(call, reduction, ~reduction.forward().weak))
    assert reached == set(regimes.REGIMES)


@settings(max_examples=400)
@given(
    generate.recipes(12, 300) | generate.recipes(12, 300, kinds=values.SHARP),
    st.sampled_from(list(IDENTITIES)),
    st.sampled_from(list(FORMATS)),
)
def test_every_recipe_gives_a_valid_call_that_its_layouts_can_hold(recipe, reduce, dtype):
    call = generate.expand(recipe, reduce, dtype, backward=True)
    assert calls.flaw(call) == "none"
    np.testing.assert_array_equal(FORMATS[dtype].round(call["data"]), call["data"])
    for name, layout in call["layouts"].items():
        np.testing.assert_array_equal(layouts.conform(call[name], layout), call[name])


def test_a_weak_result_reaches_and_counts_nothing():
    call = simple("sum", "float32", [3e38, 3e38, -3e38])
    tally = judged(judges.reduction, call, observe(device.run_reduction, call)).tally
    assert (tally.weak, tally.judged[judges.UNIT], dict(tally.regimes)) == (1, 0, {})


@pytest.mark.parametrize(
    ("call", "quantity", "under", "beyond"),
    [
        (simple("max", "float32", [2, 2], -1), "grad", -1, -0.75),
        (simple("prod", "float32", [1e-30, 1e-30], 1), "grad", 0, 2e-30),
        (simple("prod", "float32", [1e30, 1e30], 1), "grad", np.inf, np.nan),
        (simple("sum", "bfloat16", [1] * 4096), "output", 256, 0),
        (simple("sum", "float16", [1.001] * 10), "output", 10.015625, 10.25),
        (simple("mean", "float16", [1] * 70_000), "output", 0, 0.5),
        (simple("mean", "float16", [0] * 70_000, 1024), "grad", 0, 0.01),
    ],
)
def test_a_ceiling_excuses_its_cause_and_no_more(call, quantity, under, beyond):
    seen = observe(device.run_reduction, call)
    for value, defects, fails in ((under, (), True), (under, KNOWN, False), (beyond, KNOWN, True)):
        seen[quantity][:] = value
        assert bool(judged(judges.reduction, call, seen, defects).mismatches) == fails


def test_shrinking_keeps_calls_valid_and_ends_small():
    def fails(call):
        reduction = calls.reduction(call)
        return (reduction.segments.lengths >= 3).any() and (reduction.terms < 0).any()

    for seed in range(12):
        call = generate.expand(
            generate.Recipe(seed, size=9, elements=300, values="ordinary"), "sum", "float32", True
        )
        assert fails(call)
        while smaller := next(filter(fails, shrink.simpler(call, Mismatch("grad", ""))), None):
            call = smaller
            assert calls.reduction(call).forward().value.shape == call["upstream"].shape
        assert sorted(call["data"].ravel()) == [-1, 1, 1]
        assert not call["layouts"]


@pytest.mark.parametrize("reduce", ["sum", "prod", "max"])
def test_finite_differences_notice_a_gradient_that_is_slightly_off(reduce):
    call = generate_special.differences(generate.Recipe(3), reduce)
    seen = observe(device_special.run_differences, call)
    assert not judged(judges.differences, call, seen).mismatches
    assert judged(judges.differences, call, seen | {"grad": seen["grad"] * (1 + 1e-7)}).mismatches


@pytest.mark.parametrize("feature", ["forward_mode", "second_derivative"])
@pytest.mark.parametrize("reduce", ["mean", "prod", "max"])
def test_a_feature_that_torch_gains_is_judged(feature, reduce, monkeypatch):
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
        call = generate_special.feature(seed, feature, reduce)
        leading = call["data"].shape[: calls.axis(call)]
        seen = observe(device_special.run_feature, call)
        assert not judged(judges.feature, call, seen).mismatches
        assert judged(judges.feature, call, seen | {"result": seen["result"] + 1e-6}).mismatches


@pytest.mark.parametrize("flaw", generate_special.FLAWS)
def test_an_invalid_call_that_gets_a_result_fails(flaw):
    call = generate_special.invalid(0, flaw, "cpu")
    assert calls.describe(call).startswith("segment_reduce")
    for outcome, fails in (("a result", True), ("an exception", False)):
        assert (
            bool(judged(judges.invalid, call, {"outcome": outcome, "side effects": []}).mismatches) == fails
        )


def test_no_call_lets_the_free_stride_defect_write_outside_the_gradient():
    recipes = [
        generate.Recipe(seed, rank=3, axis=1, lengths=(1,), layout=("free_stride",)) for seed in range(60)
    ]
    excesses = {calls.stride_excess(generate.expand(r, "sum", "float32", True), "data") for r in recipes}
    assert min(excesses) < 0 == max(excesses)
