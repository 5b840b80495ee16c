import ast
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from gpucts import script
from gpucts.errors import BadInput
from gpucts.reproducer import read_call
from gpucts.verdict import Mismatch
from gpucts_cases.allocator import contents, fixed, plans
from gpucts_cases.allocator.properties import SEQUENCE
from gpucts_reference import allocator_contents
from gpucts_reference.allocator import MIB, STEP_KINDS, Settings
from gpucts_reference.allocator_rounds import card_leaks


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


def reading(block):
    sums = torch.zeros(contents.row_count(len(block)), dtype=torch.int64)
    contents.queue_row_sums(block, sums)
    return {"checksum": contents.checksum(sums), **contents.sample(block, 5)}


@pytest.mark.parametrize("size", [1, 7, 8, 9, 8191, 8192, 8200, 3 * MIB + 5])
def test_the_worker_reads_what_the_reference_expects(size):
    contents.write(block := torch.zeros(size, dtype=torch.uint8), 2**20 + 77)
    seen = reading(block)
    assert allocator_contents.right_reading(size, 2**20 + 77, seen.pop("index", 0)) == seen
    assert contents.stretches(block) == allocator_contents.right_stretches(size, 2**20 + 77)


def test_the_checksum_sees_one_wrong_bit_and_pages_that_changed_places():
    contents.write(block := torch.zeros(4 * MIB, dtype=torch.uint8), 3)
    flipped = block.clone()
    flipped[12345] ^= 1
    assert len({reading(each)["checksum"] for each in (block, flipped, block.roll(2 * MIB))}) == 3


def test_other_tenants_are_not_taken_for_a_leak():
    random = np.random.default_rng(0)
    for _ in range(500):
        restless = random.choice([-500, 0, 0, 500], (18, 2)) * MIB
        growing = random.integers(20, 200, (18, 2)) * MIB
        once = np.zeros((18, 2), dtype=int)
        once[random.integers(18), 0] = 900 * MIB
        for losses in restless, growing, once:
            assert not [*card_leaks(losses.tolist())]
        assert [*card_leaks((once + np.array([2 * MIB, 0])).tolist())]


def planned(machine):
    calls = []

    class Noting(plans.planner(machine, plans.MODES["expandable"])):
        def teardown(self):
            calls.append(self.call())

    run_state_machine_as_test(Noting, settings=settings(max_examples=12, stateful_step_count=60))
    return calls


def test_plans_hold_every_kind_of_step_and_stay_clear_of_known_crashes_and_of_the_whole_card():
    calls = planned(plans.Everything)
    assert {step["op"] for call in calls for step in call["steps"]} == set(STEP_KINDS)
    assert not any(SEQUENCE.facts(call)["outlives_shared_pool"] for call in calls)
    assert not any(SEQUENCE.worker(call).exclusive for call in calls)
    assert any(SEQUENCE.facts(call)["outlives_shared_pool"] for call in planned(plans.Outliving))


@pytest.mark.parametrize("step", [{"op": "explode"}, fixed.allocate(0, -1), fixed.allocate(0, 1, stream=7)])
def test_a_stored_call_with_a_senseless_step_is_refused(step):
    with pytest.raises(BadInput, match="step 1 has no such op, size or stream"):
        read_call(SEQUENCE, {"settings": plans.MODES["classic"], "steps": [step]})


def test_a_call_above_4_gib_has_the_card_to_itself():
    assert SEQUENCE.worker({"settings": plans.MODES["classic"], "steps": fixed.BEYOND_32_BITS}).exclusive


def test_a_sequence_shrinks_to_the_steps_that_matter():
    def fails(call):
        kinds = {step["op"] for step in call["steps"] if step.get("size", 3 * MIB) > MIB}
        return {"capture", "replay"} <= kinds

    call = {
        "settings": plans.MODES["classic"] | plans.OPTIONS["combined"],
        "steps": fixed.SEQUENCES["pools and graphs"],
    }
    while simpler := next(filter(fails, SEQUENCE.simpler(call, Mismatch("contents", ""))), None):
        call = simpler
    assert call["settings"] == plans.MODES["classic"]
    assert sorted((step["op"], step.get("size")) for step in call["steps"]) == [
        ("capture", 2 * MIB),
        ("replay", None),
    ]


@pytest.mark.parametrize(
    "module", ["allocator.player", "allocator.rounds", "allocator.neighbour", "ipc.pair"]
)
def test_the_modules_of_a_reproducer_share_no_name(module):
    names = Counter()
    for source in script.bundle(["gpucts.host", f"gpucts_cases.{module}"]).values():
        for node in ast.parse(source).body:
            targets = node.targets if isinstance(node, ast.Assign) else []
            names.update(
                name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)
            )
            names.update([node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else [])
    assert [name for name, count in names.items() if count > 1] == []
