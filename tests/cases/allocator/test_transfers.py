import numpy as np
import pytest

from gpucts.errors import BadInput
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Verdict
from gpucts_cases.allocator.generate.transfers import BetweenCards, Reuse, Transfers, deep_backlog
from gpucts_cases.allocator.subsystem import TRANSFER_REPEATS, TRANSFERS
from gpucts_cases.allocator.worker.transfer_lines import HOMES, WAITS, Lines
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator.transfers import right_readings


def step(op, stream=0, **fields):
    return {"op": op, "stream": stream, "wait": "wait_stream", **fields}


def new(buffer, home="card"):
    return step("new", buffer=buffer, home=home, size=4)


def copy(source, target, stream, count=2):
    return step("copy", stream, source=source, start=1, target=target, at=2, count=count, graph=False)


def planned(lacking):
    return [Transfers(seed, MODES["classic"], lacking).plan(80) for seed in range(8)]


def test_plans_are_valid_and_hold_every_home_and_way_to_wait():
    calls = planned(())
    assert [read_call(TRANSFERS, call) for call in calls] == calls
    steps = [each for call in calls for each in call["steps"]]
    assert {each.get("wait") for each in steps} == {*WAITS, None}
    assert {each.get("home") for each in steps} == {*HOMES, None}
    assert not any(each.get("home") == "peer" for call in planned(["peer access"]) for each in call["steps"])


@pytest.mark.parametrize("seed", range(8))
def test_plans_between_cards_are_valid_and_copy_each_way(seed):
    call = BetweenCards(seed, MODES["classic"], ()).plan(20)
    assert read_call(TRANSFER_REPEATS, call) == call
    homes = {each["buffer"]: each["home"] for each in call["steps"] if each["op"] == "new"}
    ways = {(homes[each["source"]], homes[each["target"]]) for each in call["steps"] if each["op"] == "copy"}
    assert {("card", "peer"), ("peer", "card")} <= ways


def test_plans_of_reuse_are_valid():
    calls = [Reuse(seed, MODES["classic"], ()).plan(120) for seed in range(8)]
    calls.append(deep_backlog(MODES["classic"], 600, 0))
    assert [read_call(TRANSFERS, call) for call in calls] == calls
    assert {"record_idle", "pause", "empty_cache"} < {each["op"] for call in calls for each in call["steps"]}


@pytest.mark.parametrize(
    ("stream", "between", "busy_from_afar"),
    [
        (0, [new(1, "peer")], True),
        (0, [new(1)], False),
        (1, [new(1, "peer")], False),
        (0, [step("read", buffer=0), new(1, "peer")], False),
    ],
)
def test_only_queued_work_of_another_cards_default_stream_is_busy_from_afar(stream, between, busy_from_afar):
    steps = [new(0) | {"stream": stream}, *between, {"op": "free", "buffer": 0}, {"op": "empty_cache"}]
    assert Lines(steps, {}).unmaps_busy_from_afar is busy_from_afar


def test_the_reference_takes_the_steps_one_after_another():
    steps = [new(0), new(1), copy(0, 1, 1), step("grow", buffer=1, by=1), step("read", buffer=1)]
    assert {number: got.tolist() for number, got in right_readings(steps).items()} == {5: [2, 3, 2, 3, 0]}


@pytest.mark.parametrize(("expandable", "wrong"), [(False, []), (True, ["expandable"])])
def test_the_mode_is_proven_and_only_steps_up_to_a_read_count(expandable, wrong):
    call = {"settings": MODES["classic"], "steps": [new(0), step("read", buffer=0), new(1)]}
    seen = {"read2": np.arange(1, 5), "expandable": [expandable], "backend": "native"}
    seen |= {"left": [0, 0], "leaks": {}}
    TRANSFERS.judge(call, seen, verdict := Verdict({}, []))
    assert [mismatch.quantity for mismatch in verdict.mismatches] == wrong
    assert verdict.tally.judged["steps"] == 2


def test_a_stream_waits_for_what_conflicts_and_for_nothing_else():
    steps = [new(0), new(1, "pinned"), new(2, "pinned"), copy(0, 1, 1), copy(0, 2, 2), copy(0, 1, 1)]
    lines = Lines([*steps, step("read", buffer=2)], {"card": 0}).lines
    waits = [line for line in lines if line.startswith("card") and "=" not in line]
    assert waits == ["card1.wait_stream(card0)", "card2.wait_stream(card0)", "card2.synchronize()"]


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (copy(0, 1, 0, count=3), "step 3 needs other buffers"),
        (copy(0, 0, 0), "step 3 needs other buffers"),
        (step("grow", buffer=1, by=1), "step 3 needs other buffers"),
        (step("read", buffer="0; import os"), "buffer"),
        (step("read", buffer=0) | {"wait": "{stream.__class__}"}, "wait"),
    ],
)
def test_a_stored_call_holds_only_numbers_and_names_that_fit(last, reason):
    with pytest.raises(BadInput, match=reason):
        read_call(TRANSFERS, {"settings": MODES["classic"], "steps": [new(0), new(1, "pinned"), last]})
