"""What was stored in version 1 means the same now."""

from pathlib import Path

import pytest

from gpucts.repro import reproducer
from gpucts_cases.ipc.calls import steps_of
from gpucts_cases.ipc.saved import allocate, share
from gpucts_cases.ipc.steps.processes import Collect
from gpucts_cases.ipc.steps.tensors import Add
from gpucts_cases.ipc.subsystem import SEQUENCE
from gpucts_cases.ipc.upgrade import UPGRADE
from gpucts_cases.kits.segments import MODES
from gpucts_reference.ipc.problems import WrongMapping, WrongView

STORED = Path(__file__).parents[2] / "stored"


def upgraded(steps, **options):
    call = {"settings": MODES["classic"], "steps": steps, **options}
    return steps_of(reproducer.read_call(SEQUENCE, call, upgrade=UPGRADE))


def test_stored_rounds_become_the_steps_of_one_round():
    call, words = reproducer.load(STORED / "v1/ipc.footprint.expandable.json").call, 5242880
    steps = [allocate(0, 1, words), share(0, 2, count=words), allocate(1, 1, words), share(1, 3, count=words)]
    assert (steps_of(call), call["rounds"], call["whole_card"]) == (steps, 5, False)


def test_a_stored_sequence_keeps_its_queued_writes():
    call = reproducer.load(STORED / "b92b7c4/ipc.known.second-share-does-not-wait.json").call
    again = [share(0, name, count=100, queued_write=True, delay=10) for name in (2, 3, 4)]
    assert steps_of(call) == [allocate(0, 0, 100), share(0, 1, count=100), *again]


def test_the_fields_of_steps_are_renamed():
    view = {"start": 0, "count": 1, "stride": 1, "dtype": "int64"}
    assert upgraded(
        [
            {"op": "allocate", "tensor": 0, "side": 1, "words": 8},
            {"op": "allocate", "tensor": 1, "side": 2, "words": 8, "untouched": True},
            {"op": "share", "tensor": 0, "as": 2, "elsewhere": True, "company": 2, **view},
            {"op": "add", "tensor": 0, "signal": 0, "borrowed": True},
            {"op": "collect", "side": 1, "short": True},
        ]
    ) == [
        allocate(0, 1, 8),
        allocate(1, 2, 8, unwritten=True),
        share(0, 2, other_stream=True, small_tensors=2),
        Add(tensor=0, waiter=0, waiters_event=True),
        Collect(process=1, by_oom=True),
    ]


def test_with_pooling_an_odd_name_had_a_pool_of_its_own():
    steps = [{"op": "allocate", "tensor": name, "side": 0, "words": 8} for name in (0, 1)]
    assert upgraded(steps, pooling=True) == [allocate(0, 0, 8), allocate(1, 0, 8, own_pool=True)]


def wrong_view(attribute):
    return WrongView(process=1, tensor=1, attribute=attribute, got=False, expected=True)


@pytest.mark.parametrize(
    ("old", "problem"),
    [
        ("it arrived with on its card = False", wrong_view("on_its_gpu")),
        ("card and stream as before", wrong_view("keeps_current_stream")),
        ("last import goes, the driver", WrongMapping(process=1, mapped_before=True, mapped_after=True)),
    ],
)
def test_part_of_an_earlier_message_still_matches_its_problem_only(old, problem):
    assert any(text in problem.sentence() for text in UPGRADE.wordings_of(old))
    assert not any(text in wrong_view("dtype").sentence() for text in UPGRADE.wordings_of(old))
