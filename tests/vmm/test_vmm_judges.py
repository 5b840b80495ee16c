"""The judges, on true observations of the stand-in and on falsified ones."""

import copy
import itertools
import os
import random

import pytest

from gpucts.host import Host
from gpucts.verdict import Verdict
from gpucts_cases.vmm import run, scenarios
from gpucts_cases.vmm.calls import describe
from gpucts_cases.vmm.convention import judge_convention
from gpucts_cases.vmm.judge import judge_sequence
from gpucts_cases.vmm.leaks import judge_leaks, leak_per_repeat
from gpucts_cases.vmm.linux import LinuxStandIn
from gpucts_cases.vmm.outside_contract import judge_last_step
from gpucts_cases.vmm.patterns import identify, pattern_bytes
from gpucts_cases.vmm.regimes import BY_FEATURE, reached
from gpucts_cases.vmm.scenarios import call_of
from gpucts_cases.vmm.script import TORCH_CHUNK
from gpucts_cases.vmm.test_outside_contract import MISUSE, after_setup, forbidden
from gpucts_reference.vmm import Model


def wrong(judge, call, observation):
    judge(call, observation, verdict := Verdict())
    return [mismatch.quantity for mismatch in verdict.mismatches]


@pytest.fixture(scope="module")
def sequence():
    call = call_of(scenarios.aliases, scenarios.retained_handles, scenarios.shared_in_one_process)
    observation = run.run_sequence(call, Host("cpu"))
    assert not wrong(judge_sequence, call, observation)
    return call, observation


@pytest.mark.parametrize(
    ("op", "falsify", "quantity"),
    [
        ("reserve", lambda address: address + 4096, "alignment"),
        ("retain", lambda handle: handle + 1, "retained handle"),
        ("read", lambda patterns: patterns[::-1], "pattern"),
        ("properties", lambda found: found | {"card": 1}, "property card"),
        ("properties", lambda found: found | {"handle types": 1}, "property handle types"),
    ],
)
def test_a_wrong_result_is_found(sequence, op, falsify, quantity):
    call, observation = copy.deepcopy(sequence)
    outcome = observation["steps"][[step["op"] for step in call["steps"]].index(op)]
    outcome["result"] = falsify(outcome["result"])
    assert wrong(judge_sequence, call, observation) == [quantity]


@pytest.mark.parametrize(("op", "quantity"), [("reserve", "overlap"), ("export", "new value")])
def test_a_value_that_is_still_in_use_is_found(sequence, op, quantity):
    call, observation = copy.deepcopy(sequence)
    first, second, *_ = (o for s, o in zip(call["steps"], observation["steps"], strict=True) if s["op"] == op)
    second["result"] = first["result"]
    assert wrong(judge_sequence, call, observation) == [quantity]


def test_a_state_that_omits_a_mapping_is_no_pass(sequence):
    call, observation = copy.deepcopy(sequence)
    observation["steps"][5]["state"]["r0"].clear()
    with pytest.raises(KeyError):
        wrong(judge_sequence, call, observation)


def test_patterns_tell_their_number_or_where_they_break():
    data = pattern_bytes(5, 1, 4096)
    assert (identify(data, 0, 4096), identify(data[-16:], 4080, 4096)) == (5, 5)
    assert identify(bytes(16), 0, 4096) == "zeros"
    assert (
        identify(data[:100] + bytes([data[100] ^ 1]) + data[101:], 0, 4096) == "pattern 5 up to byte 100 only"
    )


def test_fixed_scenarios_reach_every_regime():
    named = [
        value for value in vars(scenarios).values() if getattr(value, "__module__", "") == scenarios.__name__
    ]
    found = set()
    for scenario, by in itertools.product(set(named) - {call_of}, ("copy", "kernel")):
        model, steps = Model(), call_of(scenario, by=by)["steps"]
        for number, step in enumerate(steps):
            found.update(reached(model, step, steps[:number], TORCH_CHUNK))
            model.apply(step)
    assert found >= set(itertools.chain(*BY_FEATURE.values()))


@pytest.fixture(scope="module")
def refused_misuse():
    call = after_setup(MISUSE["access_half"])
    return call, run.run_outside_contract(call, Host("cpu"))


def test_misuse_may_be_refused_accepted_or_fatal(refused_misuse):
    call, observation = refused_misuse
    answers = []
    for last in (observation["last"], {"refused": None}, {"died": True}):
        judge_last_step(call, observation | {"last": last}, verdict := Verdict())
        assert not verdict.mismatches
        answers += verdict.tally.behaviour.popitem()[1]
    assert [answer.partition(":")[0] for answer in answers] == ["refused", "accepted", "the process died"]


def test_a_refusal_that_changed_the_state_fails(refused_misuse):
    call, observation = copy.deepcopy(refused_misuse)
    observation["last"]["state"]["r0"][0]["access"] = ["read"]
    assert wrong(judge_last_step, call, observation) == ["access"]


def test_a_forbidden_store_must_be_stopped_and_change_nothing():
    call = forbidden("write", "read_only", "copy", watched=True)
    observation = run.run_outside_contract(call, Host("cpu"))
    assert not wrong(judge_last_step, call, observation)
    assert wrong(judge_last_step, call, observation | {"last": {"refused": None}}) == ["enforcement"]
    next(iter(observation["bystander"].values()))[0]["head"] = 99
    assert wrong(judge_last_step, call, observation) == ["pattern"]


def test_a_forbidden_step_without_a_control_is_refused():
    call = forbidden("read", "no_access", "copy", watched=False)
    call["steps"] = [step for step in call["steps"] if step["op"] != "read"]
    with pytest.raises(ValueError, match="needs a control"):
        describe(call)


@pytest.mark.parametrize(
    ("growth", "leak"),
    [
        ([8, 12, 20, 32, 52], 4),
        ([12, 12, 20, 32, 52], 4),
        ([8, 12, 0], 0),  # a cache that fills
        ([400, 400, 400, 400, 400], 0),  # steps that do not depend on the number of repeats
        ([1, 1, 1, 1, 1], 0),
    ],
)
def test_only_growth_in_step_with_the_repeats_is_a_leak(growth, leak):
    assert leak_per_repeat(growth, unit=2) == leak


@pytest.mark.parametrize("tenant", ["steady", "erratic"])
def test_another_tenant_causes_no_failure(monkeypatch, tenant):
    """Time passes only in Create and in sleep, and the tenant allocates as it passes."""
    clock, chance, create = [0.0], random.Random(0), LinuxStandIn.create

    def wait(seconds):
        clock[0] += seconds

    def memory_info(self):
        used = clock[0] * 2**24 if tenant == "steady" else chance.randrange(2**30)
        return 2**40 - int(used), 2**40

    monkeypatch.setattr(run, "time", type("Clock", (), {"monotonic": lambda: clock[0], "sleep": wait}))
    monkeypatch.setattr(LinuxStandIn, "create", lambda *arguments: wait(1) or create(*arguments))
    monkeypatch.setattr(LinuxStandIn, "memory_info", memory_info)
    call = call_of(scenarios.short_lived, gauges=["device memory"])
    for _ in range(200):
        assert not wrong(judge_leaks, call, run.run_repeatedly(call, Host("cpu")))


def test_a_leak_of_device_memory_is_found(monkeypatch):
    kept = []
    release = LinuxStandIn.release
    monkeypatch.setattr(
        LinuxStandIn,
        "release",
        lambda self, h: kept.append(os.dup(self.allocations[h].fd)) or release(self, h),
    )
    call = call_of(scenarios.short_lived, gauges=["device memory"])
    try:
        assert wrong(judge_leaks, call, run.run_repeatedly(call, Host("cpu"))) == ["device memory"]
    finally:
        for fd in kept:
            os.close(fd)


@pytest.mark.parametrize(
    ("backend", "version", "found", "failures"),
    [
        ("rocm", (7, 0), "pointer", []),
        ("rocm", (7, 0), "value", ["fd convention"]),
        ("rocm", (7, 1), "pointer", ["fd convention"]),
        ("rocm", (7, 15), "value", []),
        ("cuda", (13, 0), "value", []),
        ("cuda", (13, 0), "none", ["fd import"]),
    ],
)
def test_the_fd_convention_must_agree_with_the_version(backend, version, found, failures):
    observation = {"backend": backend, "version": version, "convention": found, "attempts": {}}
    assert wrong(judge_convention, {}, observation) == failures
