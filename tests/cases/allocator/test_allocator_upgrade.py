"""What was stored in version 1 means the same now."""

from pathlib import Path

import pytest

from gpucts.known import entries
from gpucts.repro import reproducer
from gpucts_cases.allocator.calls import steps_of
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free, FreeBusy, RecordStream
from gpucts_cases.allocator.steps.peer import PassThroughPeer
from gpucts_cases.allocator.steps.pinned import Pin
from gpucts_cases.allocator.steps.transfers import Copy, TransferStep
from gpucts_cases.allocator.subsystem import SUBSYSTEM
from gpucts_cases.allocator.upgrade import UPGRADE
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import MIB
from gpucts_reference.allocator.problems.memory import LimitExceeded, NeedlessOom
from gpucts_reference.allocator.problems.process import InternalAssert, SideEffect

STORED = Path(__file__).parents[2] / "stored"


def upgraded(name, **call):
    call["settings"] = MODES["classic"]
    return steps_of(reproducer.read_call(SUBSYSTEM.property_named(name), call, upgrade=UPGRADE))


def test_a_stored_cycle_becomes_the_steps_of_one_round():
    call = reproducer.load(STORED / "v1/allocator.growth.expandable.max_split.json").call
    requests = [Allocate(block=n, size=size * MIB, unwritten=True) for n, size in enumerate([40, 40, 2])]
    assert (steps_of(call), call["rounds"]) == ([*requests, Free(block=1), Free(block=0)], 12)


def test_a_stored_transfer_keeps_its_target_stream():
    call = reproducer.load(STORED / "b92b7c4/allocator.known.other-default-stream-not-recorded.json").call
    assert TransferStep.parse(call["steps"])[2] == Copy(
        source=0, target=1, count=8, stream=1, target_stream=0, late=100
    )


def test_a_release_is_made_on_both_streams_and_by_the_same_threads():
    assert upgraded("release", sizes=[8], rounds=1, thread=1) == [
        step
        for stream in (0, 1)
        for step in (
            Allocate(block=0, size=8, stream=stream, thread=3, ones=True, unwritten=True),
            Free(block=0, thread=1),
            EmptyCache(thread=1),
        )
    ]


def test_blocks_for_a_peer_become_steps():
    before = [{"size": 8, "keep": False}, {"size": 9, "keep": True}]
    assert upgraded("peer", before=before, blocks=[{"size": 10, "keep": False}]) == [
        *(Allocate(block=0, size=8, unwritten=True), Allocate(block=1, size=9, unwritten=True)),
        *(Free(block=0), EmptyCache(), PassThroughPeer(block=1)),
        *(Allocate(block=2, size=10, unwritten=True), PassThroughPeer(block=2, free=True)),
    ]


def test_the_blocks_of_checkpoints_lie_in_the_pool():
    (step,) = upgraded("checkpoints", steps=[{"op": "allocate", "block": 0, "size": 8}])
    assert step == Allocate(block=0, size=8, pool=0, unwritten=True)


@pytest.mark.parametrize("size", [8, 9])
def test_an_odd_size_keeps_the_api_that_it_chose(size):
    steps = [
        {"op": "allocate", "block": name, "size": size, "stream": 0, "raw": bool(name)} for name in (0, 1)
    ]
    steps += [{"op": op, "block": 0, "stream": 1} for op in ("record_stream", "free_busy")]
    odd = size == 9
    assert upgraded("sequence", steps=[*steps, {"op": "pin", "pinned": 0, "size": size}]) == [
        Allocate(block=0, size=size),
        Allocate(block=1, size=size, raw=True, stream_as_int=odd),
        RecordStream(block=0, stream=1, through_view=odd),
        FreeBusy(block=0, stream=1, through_view=odd),
        Pin(pinned=0, size=size, after_writing=odd),
    ]


def test_every_reproducer_in_a_released_file_still_lies_in_its_region():
    defects = entries.load(STORED / "b92b7c4/allocator.toml", "allocator")
    assert len(defects) > 40
    for defect in defects:
        facts = SUBSYSTEM.property_named(defect.witness_property).facts(defect.witness)
        known_before_running = (
            all(
                name not in facts or (facts[name] is not None and test.holds(facts[name]))
                for name, test in box.items()
            )
            for box in defect.region.boxes
        )
        assert any(known_before_running), defect.id


@pytest.mark.parametrize(
    ("earlier", "problem"),
    [
        ("is left current (the card)", SideEffect(on="current_gpu")),
        ("the cap was enforced by another error: NVML", InternalAssert(injected=False, error="NVML")),
        ("to 9 bytes under a cap", LimitExceeded(before=1, after=9, limit=2, slack=0)),
        (
            "is refused, although a second try",
            NeedlessOom(size=8, could_use="released_cache", expandable=False),
        ),
    ],
)
def test_a_ceiling_that_matched_a_sentence_still_matches_its_problem(earlier, problem):
    assert earlier not in problem.sentence()
    assert any(text in problem.sentence() for text in UPGRADE.wordings_of(earlier))


def test_it_matches_no_other():
    wordings = UPGRADE.wordings_of("is left current (the card)")
    assert not any(text in SideEffect(on="current_stream").sentence() for text in wordings)
