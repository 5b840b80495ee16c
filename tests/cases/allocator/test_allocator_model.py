from dataclasses import replace

import pytest
import torch

from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Mismatch
from gpucts_cases.allocator.calls import SEQUENCE_STEPS
from gpucts_cases.allocator.generate import blocks as generate
from gpucts_cases.allocator.generate import injected_errors, saved
from gpucts_cases.allocator.generate.programs import THEMES, Programs
from gpucts_cases.allocator.generate.special import LeakRound, plain_program
from gpucts_cases.allocator.steps.blocks import EmptyCache, Read
from gpucts_cases.allocator.steps.graphs import BeginCapture
from gpucts_cases.allocator.steps.pools import DropPool
from gpucts_cases.allocator.steps.process import Refuse
from gpucts_cases.allocator.subsystem import SEQUENCE
from gpucts_cases.allocator.triggers import Tracker
from gpucts_cases.allocator.worker import contents
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.worker.kernels import Kernels
from gpucts_reference.allocator import MIB, Settings
from gpucts_reference.allocator import contents as allocator_contents
from gpucts_reference.allocator.spans import first_overlap

STEP_KINDS = {kind.op for kind in SEQUENCE_STEPS if kind.feature is None}
PROGRAM_STEP_KINDS = {kind.op for kind in SEQUENCE_STEPS} - STEP_KINDS - {"refuse"}


@pytest.mark.parametrize(
    ("divisions", "size", "rounded"),
    [
        (None, 1, 512),
        (None, 512, 512),
        (None, 513, 1024),
        (4, 1200, 1536),
        (4, 4097, 5120),
        (4, 1200 << 10, 1280 << 10),
        (2, 2 * MIB, 2 * MIB),
    ],
)
def test_rounding(divisions, size, rounded):
    assert Settings(True, roundup_power2_divisions=divisions).rounded(size) == rounded


def checksum(block):
    sums = torch.zeros(contents.row_count(len(block)), dtype=torch.int64)
    contents.sum_rows(contents.words(block), sums)
    return contents.checksum(sums)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 8191, 8192, 8200, 3 * MIB + 5])
def test_the_worker_reads_what_the_reference_expects(size):
    contents.write(Kernels(), block := torch.zeros(size, dtype=torch.uint8), 2**20 + 77)
    index = size // 16
    assert checksum(block) == allocator_contents.checksum(size, 2**20 + 77)
    assert contents.sample(block, index) == allocator_contents.right_sample(size, 2**20 + 77, index)
    assert contents.stretches(block) == allocator_contents.right_stretches(size, 2**20 + 77)


def test_the_checksum_sees_one_wrong_bit_and_pages_that_changed_places():
    contents.write(Kernels(), block := torch.zeros(4 * MIB, dtype=torch.uint8), 3)
    flipped = block.clone()
    flipped[12345] ^= 1
    assert len({checksum(each) for each in (block, flipped, block.roll(2 * MIB))}) == 3


def planned(machine, **options):
    return [machine(seed, MODES["expandable"], **options).plan(70) for seed in range(12)]


def test_plans_hold_every_kind_of_step_and_stay_clear_of_known_crashes_and_of_the_whole_card():
    calls = planned(generate.Everything)
    assert {step["op"] for call in calls for step in call["steps"]} == set(STEP_KINDS)
    assert not any(SEQUENCE.facts(call)["outlives_shared_pool"] for call in calls)
    assert [read_call(SEQUENCE, call) for call in calls] == calls
    assert not any(SEQUENCE.worker(call).is_large for call in calls)
    assert any(SEQUENCE.facts(call)["outlives_shared_pool"] for call in planned(generate.Outliving))


def test_without_pools_every_other_kind_of_step_is_planned():
    steps = [
        step for call in planned(generate.Everything, lacking=["expandable pools"]) for step in call["steps"]
    ]
    assert {step["op"] for step in steps} == set(STEP_KINDS) - {"drop_pool"}
    assert {step.get("pool") for step in steps} == {None}


def test_programs_hold_every_kind_of_step_and_habit_and_are_valid_calls():
    calls = [call for theme in (*THEMES, "all") for call in planned(Programs, theme=theme, lacking=())]
    assert [read_call(SEQUENCE, call) for call in calls] == calls
    assert {step["op"] for call in calls for step in call["steps"]} >= {*PROGRAM_STEP_KINDS, "refuse", "cap"}
    reached = {name for call in calls for name, holds in SEQUENCE.facts(call).items() if holds}
    assert reached >= {"reenters_pool", "abandons_capture", "oom_in_capture", "releases_beside_capture"}


@pytest.mark.parametrize("lacking", [(), ("refusals", "invalid captures", "use_on_oom", "no_split")])
def test_the_fixed_programs_alone_hold_every_kind_of_step(lacking):
    plans = [plain_program(MODES["classic"], theme, lacking) for theme in (*THEMES, "everything")]
    assert not any(Tracker(call).triggers() for call in plans)
    assert {step["op"] for call in plans for step in call["steps"]} >= set(PROGRAM_STEP_KINDS)


@pytest.mark.parametrize("missing", ["enter_pool", "record_stream", "drop_graph", "empty_cache"])
def test_a_pending_free_is_a_risk_only_in_a_dropped_pool_that_is_emptied_without_waiting(missing):
    call = next(e.witness for e in entries.load_all([]) if e.id == "pool-deleted-under-a-pending-free")
    assert Tracker(call).triggers() == {"empties_under_pending_free"}
    assert not Tracker(call | {"steps": [step for step in call["steps"] if step["op"] != missing]}).triggers()


def test_the_rounds_of_a_leak_case_trigger_no_known_defect_and_take_every_kind_of_memory():
    calls = [LeakRound(seed, MODES["expandable"], ()).plan(74) for seed in range(20)]
    assert not any(Tracker(call | {"other_card": True}).triggers() for call in calls)
    complete = [
        {"allocate", "pin", "begin_capture"} <= {step["op"] for step in call["steps"]} for call in calls
    ]
    assert sum(complete) >= 17


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (Read(block=0), "cannot be done in a capture"),
        (replace(saved.allocate(1, 8, stream=1), thread=1), "streams are for its thread"),
        (DropPool(pool=0, thread=1), "must outlive its graphs"),
    ],
)
def test_a_stored_call_outside_the_contract_is_refused(step, reason):
    begin = BeginCapture(graph=0, streams=[1], mode="relaxed", pool=0)
    with pytest.raises(BadInput, match=f"step 3, .*{reason}"):
        read_call(SEQUENCE, saved.program(MODES["classic"], [saved.allocate(0, 8), begin, step]))


def test_a_thorough_sweep_refuses_each_call_in_each_way():
    calls = injected_errors.every_injected_error("cuMemMap", thorough=True)
    assert len({Refuse.parse(read_call(SEQUENCE, call)["steps"])[0] for call in calls}) == 6 * 2 * 2


def test_blocks_overlap_only_while_both_are_live():
    assert first_overlap([(0, 8), (8, 8), (0, 0), (4, 4)]) is None
    assert first_overlap([(0, 8), (16, 8), (0, 0), (4, 13)]) == ((4, 17), (16, 24))


@pytest.mark.parametrize(
    "step", [{"op": "explode"}, saved.allocate(0, -1).to_data(), saved.allocate(0, 1, stream=7).to_data()]
)
def test_a_stored_call_with_a_senseless_step_is_refused(step):
    with pytest.raises(BadInput, match=r"call.steps\[0\].(op|size|stream)"):
        read_call(SEQUENCE, {"settings": MODES["classic"], "steps": [step]})


def test_a_call_above_4_gib_has_the_card_to_itself():
    assert SEQUENCE.worker(saved.program(MODES["classic"], saved.BEYOND_32_BITS)).is_large


def test_a_sequence_shrinks_to_the_steps_that_matter():
    def fails(call):
        kinds = {step["op"] for step in call["steps"] if step.get("size", 3 * MIB) > MIB}
        return {"capture", "replay"} <= kinds

    call = saved.program(MODES["classic"] | generate.OPTIONS["combined"], saved.SEQUENCES["pools and graphs"])
    while simpler := next(filter(fails, SEQUENCE.simpler(call, Mismatch("contents", ""))), None):
        call = simpler
    assert call["settings"] == MODES["classic"]
    assert sorted((step["op"], step.get("size")) for step in call["steps"]) == [
        ("capture", 2 * MIB),
        ("replay", None),
    ]


@pytest.mark.parametrize(("failure", "gone"), [("exception", True), (None, False)])
def test_the_pool_of_a_failed_capture_has_gone(failure, gone):
    begin = BeginCapture(graph=1, streams=[1], mode="relaxed")
    steps = [saved.capture(0, 0, 8, failure=failure), begin, EmptyCache(thread=1)]
    risks = Tracker(saved.program(MODES["expandable"], steps)).triggers()
    assert ("releases_pool_beside_capture" in risks) is gone
