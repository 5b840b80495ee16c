"""What can be shown of workloads without a GPU. mutants/faults/workloads.py has faults for one."""

from dataclasses import replace

import pytest
from test_allocator_scripts import undefined_names

from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Verdict
from gpucts_cases.allocator.generate.workloads import THEMES, Workloads, graph_trees
from gpucts_cases.allocator.script import TRAINING
from gpucts_cases.allocator.steps.workloads import (
    CaptureModel,
    FailCapture,
    FailRequest,
    Rand,
    ReplayModel,
    WorkloadStep,
)
from gpucts_cases.allocator.subsystem import WORKLOAD
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.bundle import helpers_for
from gpucts_cases.kits.steps.step import to_data
from gpucts_reference.allocator import MIB
from gpucts_reference.allocator.workloads import (
    Leftovers,
    State,
    Workload,
    WorkloadObservation,
    WorkObservation,
)

STATE = State(allocated=512, random_state=b"0", current_stream=0, capturing=False, buffer=((128,), 4096, 512))
FIXED = {"invalid-capture-keeps-memory", "dropped-pool-keeps-memory"}
"""In later releases. While they are present, they cover more of what a workload leaves."""
GROWN = ((2**30,), 4096, 512)


def test_plans_are_valid_hold_every_step_and_name_only_what_exists():
    calls = [Workloads(seed, MODES["classic"], theme, ()).plan(16) for seed in range(12) for theme in THEMES]
    calls.append(graph_trees(MODES["classic"]))
    assert [read_call(WORKLOAD, call) for call in calls] == calls
    assert {step["op"] for call in calls for step in call["steps"]} == WorkloadStep.kinds.keys()
    lines = ["model = side = capturing = graphs = inputs = outputs = None"]
    for call in calls:
        model = Workload()
        for step in WorkloadStep.parse(call["steps"]):
            lines += step.code(model)
            step.take(model)
    assert undefined_names("\n".join([*helpers_for("\n".join(lines), TRAINING), *lines])) == set()


def test_the_async_backend_gets_only_the_steps_that_it_has():
    backend = {"backend": "cudaMallocAsync"}
    for seed in range(12):
        read_call(
            WORKLOAD, Workloads(seed, MODES["classic"], "observers", (), native=False).plan(16) | backend
        )
    with pytest.raises(BadInput, match="record_history needs torch's own allocator"):
        read_call(WORKLOAD, graph_trees(MODES["classic"]) | backend)


def wrong_quantity(steps, last=None, left=(0, 0, 0), **options):
    """With the shipped known defects, after a run in which only the `last` step or the cleanup is changed."""
    call = {"settings": MODES["classic"], "seed": 0, "steps": to_data(steps), **options}
    seen = [WorkObservation(True, STATE, STATE, 2**30) for _ in steps]
    seen[-1] = replace(seen[-1], **last or {})
    known = [each for each in entries.load_all([]) if each.subsystem == "allocator" and each.id not in FIXED]
    verdict = Verdict(WORKLOAD.facts(call), known)
    WORKLOAD.judge(call, {"workload": WorkloadObservation(seen, Leftovers(*left))}, verdict)
    return verdict.mismatches[0].quantity if verdict.mismatches else None


@pytest.mark.parametrize("same", [False, None])
def test_a_result_that_differs_or_was_not_compared_fails(same):
    assert (wrong_quantity([Rand()]), wrong_quantity([Rand()], {"same_result": same})) == (None, "result")


@pytest.mark.parametrize(
    "change",
    [
        {"allocated": 1024},
        {"random_state": b"1"},
        {"current_stream": 7},
        {"capturing": True},
        {"buffer": GROWN},
    ],
)
def test_a_neutral_step_must_leave_each_part_of_the_state(change):
    assert wrong_quantity([FailRequest()], {"after": replace(STATE, **change)}) == "state"


def test_a_failed_resize_may_change_the_shape_and_nothing_else():
    steps = [FailRequest(way="resize")]
    assert wrong_quantity(steps, {"after": replace(STATE, buffer=GROWN)}) is None
    assert wrong_quantity(steps, {"after": replace(STATE, buffer=GROWN, allocated=0)}) == "state"


def test_only_the_async_backend_may_leave_graphs_out_of_its_reserved_memory():
    steps, little = [CaptureModel(graph=0, output_mb=256), ReplayModel(graph=0)], {"reserved": 32 * MIB}
    assert wrong_quantity(steps, little) == "statistics"
    assert wrong_quantity(steps, little, backend="cudaMallocAsync") is None


@pytest.mark.parametrize(
    ("steps", "left", "quantity"),
    [
        ([Rand()], (0, 2 * MIB, 2 * MIB), "left"),
        ([FailCapture(invalid=True)], (0, 2 * MIB, 2 * MIB), None),
        ([FailCapture(invalid=True)], (0, 4 * MIB, 2 * MIB), "kept"),
        ([FailCapture(invalid=True)], (512, 2 * MIB, 2 * MIB), "left"),
    ],
)
def test_only_an_invalid_captures_own_pool_may_be_left(steps, left, quantity):
    assert wrong_quantity(steps, left=left) == quantity
