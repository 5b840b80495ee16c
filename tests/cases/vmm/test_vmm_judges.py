"""The judges, on true observations of the stand-in and on falsified ones."""

import copy
import itertools
from dataclasses import replace
from functools import partial

import pytest

from gpucts.errors import BadInput
from gpucts.host import Host
from gpucts.known import entries
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Verdict
from gpucts_cases.driver import OUT_OF_MEMORY, DriverError
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.worker.counters import LeakResult
from gpucts_cases.vmm import facts
from gpucts_cases.vmm.calls import TORCH_CHUNK, steps_of
from gpucts_cases.vmm.generate import scenarios
from gpucts_cases.vmm.generate.invalid_steps import (
    MISUSE,
    MISUSE_OF_FDS,
    after_setup,
    forbidden,
    rounds_of_misuse,
)
from gpucts_cases.vmm.generate.large import large_model
from gpucts_cases.vmm.generate.scenarios import call_of
from gpucts_cases.vmm.goals import BY_FEATURE, goals_of
from gpucts_cases.vmm.judge import judge_convention, judge_outside_contract, judge_sequence
from gpucts_cases.vmm.subsystem import LEAKS, OUTSIDE_CONTRACT, SEQUENCE, SUBSYSTEM
from gpucts_cases.vmm.worker import programs
from gpucts_cases.vmm.worker.linux import LinuxStandIn
from gpucts_cases.vmm.worker.patterns import identify, pattern_bytes
from gpucts_reference.vmm.model import Model
from gpucts_reference.vmm.observation import StepObservation

KNOWN = entries.load(SUBSYSTEM.folder / entries.FILE_NAME, "vmm")
SCENARIOS = [
    value
    for value in vars(scenarios).values()
    if getattr(value, "__module__", "") == scenarios.__name__ and value is not call_of
]


def wrong(judge, call, observation):
    judge(call, observation, verdict := Verdict())
    return [mismatch.quantity for mismatch in verdict.mismatches]


@pytest.fixture(scope="module")
def sequence():
    call = call_of(scenarios.aliases, scenarios.retained_handles, scenarios.shared_in_one_process)
    observation = programs.run_sequence(call, Host("cpu"))
    assert not wrong(judge_sequence, call, observation)
    return call, observation


@pytest.mark.parametrize(
    ("op", "falsify", "quantity"),
    [
        ("reserve", lambda address: address + 4096, "alignment"),
        ("retain", lambda handle: handle + 1, "retained handle"),
        ("read", lambda patterns: patterns[::-1], "pattern"),
        ("properties", lambda found: found | {"GPU": 1}, "property card"),
        ("properties", lambda found: found | {"handle types": 1}, "property handle types"),
    ],
)
def test_a_wrong_result_is_found(sequence, op, falsify, quantity):
    call, observation = copy.deepcopy(sequence)
    outcome = observation["program"].steps[[step["op"] for step in call["steps"]].index(op)]
    outcome.result = falsify(outcome.result)
    assert wrong(judge_sequence, call, observation) == [quantity]


@pytest.mark.parametrize(("op", "quantity"), [("reserve", "overlap"), ("export", "new value")])
def test_a_value_that_is_still_in_use_is_found(sequence, op, quantity):
    call, observation = copy.deepcopy(sequence)
    first, second, *_ = (
        o for s, o in zip(call["steps"], observation["program"].steps, strict=True) if s["op"] == op
    )
    second.result = first.result
    assert wrong(judge_sequence, call, observation) == [quantity]


def test_a_state_that_omits_a_mapping_is_no_pass(sequence):
    call, observation = copy.deepcopy(sequence)
    observation["program"].steps[5].state["r0"].clear()
    with pytest.raises(KeyError):
        wrong(judge_sequence, call, observation)


@pytest.mark.parametrize("reading", ["result", "state"])
def test_an_absent_reading_is_no_pass(sequence, reading):
    call, observation = copy.deepcopy(sequence)
    setattr(observation["program"].steps[0], reading, None)
    with pytest.raises(TypeError, match="the worker"):
        wrong(judge_sequence, call, observation)


def test_patterns_tell_their_number_or_where_they_break():
    data = pattern_bytes(5, 1, 4096)
    assert (identify(data, 0, 4096), identify(data[-16:], 4080, 4096)) == (5, 5)
    assert identify(bytes(16), 0, 4096) == "zeros"
    assert (
        identify(data[:100] + bytes([data[100] ^ 1]) + data[101:], 0, 4096) == "pattern 5 up to byte 100 only"
    )


def test_fixed_scenarios_reach_every_coverage_goal():
    found = set()
    calls = [call_of(scenario, by=by) for scenario, by in itertools.product(SCENARIOS, ("copy", "kernel"))]
    calls += [
        call_of(scenarios.on_another_thread, scenarios.grow_and_remap),
        large_model(0, 400, False, False),
    ]
    for call in calls:
        model = Model()
        for step in steps_of(call):
            found.update(goals_of(step, model, TORCH_CHUNK))
            step.apply(model)
    assert found >= set(itertools.chain(*BY_FEATURE.values()))


@pytest.fixture(scope="module")
def refused_misuse():
    call = after_setup(MISUSE["access_half"])
    return call, programs.run_outside_contract(call, Host("cpu"))


def with_invalid_step(observation, seen):
    changed = copy.deepcopy(observation)
    changed["program"].steps[-2] = seen
    return changed


def test_misuse_may_fail_succeed_or_be_fatal(refused_misuse):
    call, observation = refused_misuse
    answers = []
    for seen in (observation["program"].steps[-2], StepObservation(), StepObservation(died=True)):
        judge_outside_contract(call, with_invalid_step(observation, seen), verdict := Verdict())
        assert not verdict.mismatches
        question, (answer,) = verdict.tally.behaviour.popitem()
        assert question == "set_access r0[0:1] read (second process), where the range holds part of a mapping"
        answers.append(answer.partition(":")[0])
    assert answers == ["refused", "accepted", "the process died"]


def test_a_failed_misuse_must_change_nothing_and_be_survived(refused_misuse):
    call, observation = copy.deepcopy(refused_misuse)
    chunks = observation["program"].steps[-2].state["r0"]
    chunks[0] = replace(chunks[0], access=("read",))
    assert wrong(judge_outside_contract, call, observation) == ["access"]
    died = with_invalid_step(observation, StepObservation(error="invalid value", died=True))
    assert wrong(judge_outside_contract, call, died) == ["survival"]


def test_a_forbidden_store_must_be_stopped_and_change_nothing():
    call = forbidden("write", "read_only", "copy", watched=True)
    observation = programs.run_outside_contract(call, Host("cpu"))
    assert not wrong(judge_outside_contract, call, observation)
    succeeded = with_invalid_step(observation, StepObservation())
    assert wrong(judge_outside_contract, call, succeeded) == ["enforcement"]
    (chunks,) = observation["program"].steps[-1].state.values()
    chunks[0] = replace(chunks[0], head=99)
    assert wrong(judge_outside_contract, call, observation) == ["pattern"]


@pytest.mark.parametrize("by", ["copy", "kernel"])
@pytest.mark.parametrize("state", ["read_only", "no_access", "unmapped"])
def test_a_store_that_a_known_defect_covers_is_no_result_and_must_act_as_a_granted_one(by, state):
    observation = programs.run_outside_contract(forbidden("write", state, "copy", watched=True), Host("cpu"))
    call = forbidden("write", state, by, watched=True)
    dropped = observation["program"].steps[-3].state
    landed = copy.deepcopy(dropped)
    for chunks in landed.values():
        for at, found in chunks.items():
            if found.head is not None:
                chunks[at] = replace(found, head=99, tail=99)

    def verdict_on(state):
        changed = with_invalid_step(observation, StepObservation(state=state))
        judge_outside_contract(call, changed, verdict := Verdict({}, KNOWN))
        return [mismatch.quantity for mismatch in verdict.mismatches], verdict.tally

    if state == "unmapped":
        assert verdict_on(landed)[0] == ["enforcement"]
    else:
        mismatches, tally = verdict_on(landed)
        assert (mismatches, tally.results, len(tally.excused)) == ([], 0, 1)
        assert verdict_on(dropped)[0] == ["pattern"]


def test_out_of_memory_is_left_to_the_harness(monkeypatch):
    def full(*_):
        raise DriverError("CUDA_ERROR_OUT_OF_MEMORY", OUT_OF_MEMORY)

    monkeypatch.setattr(LinuxStandIn, "create", full)
    with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
        programs.run_sequence(call_of(scenarios.short_lived), Host("cpu"))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"op": "remap"}, r"steps\[0\].op"),
        ({"op": "create", "handle": "h", "chunks": 1, "sharable": True}, "sharable"),
        ({"op": "create", "handle": "h", "chunks": 1, "shareable": "false"}, "true or false"),
        ({"op": "create", "handle": "h", "chunks": 2**80, "shareable": False}, "chunks"),
        ({"op": "import", "handle": "h"}, "either fd or instead"),
        ({"op": "release", "handle": "h"}, "what it uses is not there"),
    ],
)
def test_a_stored_call_is_refused_with_the_cause(step, cause):
    with pytest.raises(BadInput, match=cause):
        read_call(SEQUENCE, {"least_chunk": 1, "steps": [step | {"process": 0}]})


def test_every_call_that_the_cases_make_has_its_shape():
    for scenario in SCENARIOS:
        assert read_call(SEQUENCE, call_of(scenario))
    for last in (MISUSE | MISUSE_OF_FDS).values():
        assert read_call(OUTSIDE_CONTRACT, after_setup(last, sharing=True))
    for call in rounds_of_misuse(sharing=True):
        assert read_call(LEAKS, call | {"gauges": ["fds"]})


def test_a_forbidden_step_without_a_control_is_refused():
    call = forbidden("read", "no_access", "copy", watched=False)
    call["steps"] = [step for step in call["steps"] if step["op"] != "read" or step.get("invalid")]
    with pytest.raises(BadInput, match="needs a control"):
        read_call(OUTSIDE_CONTRACT, call)


@pytest.mark.parametrize(
    ("backend", "version", "found", "failures"),
    [
        ("rocm", (7, 0), "pointer", []),
        ("rocm", (7, 0), "value", []),
        ("rocm", (6, 4), "value", ["fd convention"]),
        ("rocm", (7, 1), "pointer", ["fd convention"]),
        ("rocm", (7, 15), "value", []),
        ("cuda", (13, 0), "value", []),
        ("cuda", (13, 0), "none", ["fd import"]),
    ],
)
def test_the_fd_convention_must_agree_with_the_version(backend, version, found, failures):
    observation = {"backend": backend, "version": version, "convention": found, "attempts": {}}
    assert wrong(judge_convention, {}, observation) == failures


@pytest.mark.parametrize("entry", ["release-frees-nothing", "unmapped-memory-kept"])
@pytest.mark.parametrize(("chunks_lost", "failures"), [(1, 0), (2, 1)])
def test_a_known_leak_covers_no_more_than_was_created(entry, chunks_lost, failures):
    (defect,) = (each for each in entries.load_all([]) if each.id == entry)
    lost, call = chunks_lost * TORCH_CHUNK, defect.witness
    found = LeakResult("leak", 20, 16, [lost] * 16, [lost * number for number in range(16)])
    seen = {"leaks": {"device memory": found}}
    verdict = Verdict(facts.of_call(call), [defect])
    judge_leaks(seen, verdict, facts=partial(facts.of_leak, call, TORCH_CHUNK))
    assert len(verdict.mismatches) == failures
