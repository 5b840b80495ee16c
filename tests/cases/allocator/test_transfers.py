import numpy as np
import pytest

from gpucts.errors import BadInput
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Verdict
from gpucts_cases.allocator.generate.transfers import BetweenGpus, Reuse, Transfers, deep_backlog
from gpucts_cases.allocator.steps.transfers import HOMES, WAYS, New, TransferStep
from gpucts_cases.allocator.subsystem import TRANSFER_REPEATS, TRANSFERS
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator.contents import right_readings
from gpucts_reference.allocator.observation import TransfersObservation
from gpucts_reference.allocator.transfers import Buffers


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
    steps = [each for call in calls for each in TransferStep.parse(call["steps"])]
    assert {each.way_to_wait for each in steps} == {*WAYS}
    assert {each.home for each in steps if isinstance(each, New)} == {*HOMES}
    assert not any(each.get("home") == "peer" for call in planned(["peer access"]) for each in call["steps"])


@pytest.mark.parametrize("seed", range(8))
def test_plans_between_cards_are_valid_and_copy_each_way(seed):
    call = BetweenGpus(seed, MODES["classic"], ()).plan(20)
    assert read_call(TRANSFER_REPEATS, call) == call
    homes = {each["buffer"]: each.get("home", "card") for each in call["steps"] if each["op"] == "new"}
    ways = {(homes[each["source"]], homes[each["target"]]) for each in call["steps"] if each["op"] == "copy"}
    assert {("card", "peer"), ("peer", "card")} <= ways


def test_plans_of_reuse_are_valid():
    calls = [Reuse(seed, MODES["classic"], ()).plan(120) for seed in range(8)]
    calls.append(deep_backlog(MODES["classic"], 600, 0))
    assert [read_call(TRANSFERS, call) for call in calls] == calls
    assert {"record_idle", "pause", "empty_cache"} < {each["op"] for call in calls for each in call["steps"]}


def test_the_cache_is_emptied_after_a_wait_where_it_would_meet_a_known_defect():
    planner = Reuse(0, MODES["expandable"], ())
    planner.risky = False
    name = planner.new(home="peer", stream=0)
    planner.new(home="card", stream=1)
    planner.free(name)
    assert planner.model.other_default_stream_is_busy()
    planner.empty_cache()
    assert planner.call()["steps"][-1]["op"] == "empty_cache"
    assert not TRANSFERS.facts(planner.call())["unmaps_in_use_from_other_gpu"]


@pytest.mark.parametrize(
    ("stream", "between", "is_unmapped_in_use"),
    [
        (0, [new(1, "peer")], True),
        (0, [new(1)], False),
        (1, [new(1, "peer")], False),
        (0, [step("read", buffer=0), new(1, "peer")], False),
    ],
)
def test_only_memory_of_the_other_gpus_default_stream_is_unmapped_in_use(stream, between, is_unmapped_in_use):
    steps = [new(0) | {"stream": stream}, *between, {"op": "free", "buffer": 0}, {"op": "empty_cache"}]
    assert (
        TRANSFERS.facts({"settings": MODES["classic"], "steps": steps})["unmaps_in_use_from_other_gpu"]
        is is_unmapped_in_use
    )


def test_the_reference_takes_the_steps_one_after_another():
    steps = [new(0), new(1), copy(0, 1, 1), step("grow", buffer=1, by=1), step("read", buffer=1)]
    model = Buffers()
    ((number, buffer, got),) = right_readings(each.take(model) for each in TransferStep.parse(steps))
    assert (number, buffer, got.tolist()) == (5, 1, [2, 3, 2, 3, 0])


@pytest.mark.parametrize(("expandable", "wrong"), [(False, []), (True, ["expandable"])])
def test_the_mode_is_proven_and_only_steps_up_to_a_read_count(expandable, wrong):
    call = {"settings": MODES["classic"], "steps": [new(0), step("read", buffer=0), new(1)]}
    seen = {
        "transfers": TransfersObservation("native", [expandable], {2: np.arange(1, 5)}, 0, 0),
        "leaks": {},
    }
    TRANSFERS.judge(call, seen, verdict := Verdict({}, []))
    assert [mismatch.quantity for mismatch in verdict.mismatches] == wrong
    assert verdict.tally.judged["steps"] == 2


def test_a_stream_waits_for_what_conflicts_and_for_nothing_else():
    steps = [new(0), new(1, "pinned"), new(2, "pinned"), copy(0, 1, 1), copy(0, 2, 2), copy(0, 1, 1)]
    model, waits = Buffers(), []
    for each in TransferStep.parse([*steps, step("read", buffer=2)]):
        waits += [line.replace("card_streams", "s") for line in each.code(model) if line.startswith("card")]
        each.take(model)
    assert waits == ["s[1].wait_stream(s[0])", "s[2].wait_stream(s[0])", "s[2].synchronize()"]


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (copy(0, 1, 0, count=3), "step 3, copy: it reaches past the end"),
        (copy(0, 0, 0), "step 3, copy: a buffer cannot be copied to itself"),
        (copy(0, 5, 0), "step 3, copy: what it uses is not there"),
        (step("grow", buffer=1, by=1), "step 3, grow: a pinned buffer"),
        (step("read", buffer="0; import os"), "buffer"),
        (step("read", buffer=0) | {"wait": "{stream.__class__}"}, "wait"),
    ],
)
def test_a_stored_call_holds_only_numbers_and_names_that_fit(last, reason):
    with pytest.raises(BadInput, match=reason):
        read_call(TRANSFERS, {"settings": MODES["classic"], "steps": [new(0), new(1, "pinned"), last]})
