import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from gpucts.devices import Device
from gpucts.errors import BadInput
from gpucts.host import Host, Unsupported
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Mismatch
from gpucts_cases.ipc import generate, saved
from gpucts_cases.ipc.steps.processes import Exit, Kill
from gpucts_cases.ipc.steps.tensors import Add
from gpucts_cases.ipc.subsystem import ROUNDS, SEQUENCE, survey
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.kits.worker.gpu import select_gpu
from gpucts_reference.ipc.model import Memory


def test_sums_over_ranges_agree_with_an_array():
    random = np.random.default_rng(0)
    memory, array = Memory(0, 500, 9), np.arange(500) + (9 << 32)
    for amount in range(1, 200):
        start, stride = random.integers(500), random.choice([1, 2, 3, 64])
        where = range(500)[start::stride][: random.integers(1, 500)]
        assert memory.total(where) == array[where].sum()
        assert memory.word(where[-1]) == array[where[-1]]
        memory.additions.append((where, amount))
        array[where] += amount


@pytest.mark.parametrize(
    ("planner", "more"),
    [(generate.Sharing, ()), (generate.Group, ("discard", "forward", "fork", "exit", "kill"))],
)
def test_plans_hold_every_kind_of_step_and_share_the_gpu(planner, more):
    calls = [read_call(SEQUENCE, planner(seed, MODES["classic"]).plan(90)) for seed in range(20)]
    assert not any(SEQUENCE.worker(call).is_large for call in calls)
    kinds = {step["op"] for call in calls for step in call["steps"]}
    assert kinds == {"allocate", "add", "export", "share", "receive", "drop", "collect", *more}


def test_a_sequence_shrinks_to_a_few_possible_steps():
    def fails(call):
        return any(step["op"] == "receive" for step in call["steps"])

    call = {"settings": MODES["classic"], "steps": to_data(saved.tour())}
    while simpler := next(filter(fails, SEQUENCE.simpler(call, Mismatch("contents", ""))), None):
        call = simpler
    assert [step["op"] for step in call["steps"]] == ["allocate", "export", "receive"]


def test_an_impossible_step_is_rejected():
    with pytest.raises(BadInput, match="step 1, receive"):
        read_call(SEQUENCE, {"settings": MODES["classic"], "steps": [{"op": "receive", "tensor": 0}]})


def test_rounds_shrink_only_to_programs_that_share_each_tensor():
    call = {"settings": MODES["classic"], "rounds": 1, "whole_card": False}
    call["steps"] = to_data(saved.share_each([100, 200], owner=1))
    simpler = [read_call(ROUNDS, other) for other in ROUNDS.simpler(call, Mismatch("leak", ""))]
    assert {len(other["steps"]) for other in simpler} == {2, 4}


# A seccomp filter on the test's own child that answers pidfd_getfd with EPERM, as a container's would.
FORBIDDING = """
import ctypes, os, struct
from gpucts_cases.ipc.worker.permission import refusal
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
print(refusal(os.getpid(), 1))
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(program))) == 0
print(refusal(os.getpid(), 1))
"""


def test_a_host_that_forbids_pidfd_getfd_gets_a_skip_with_the_remedy():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", FORBIDDING], env=environment, capture_output=True, text=True)
    if run.returncode or not run.stdout.startswith("None"):
        pytest.skip(
            f"this host has no seccomp filters, or no pidfd_getfd to forbid: {run.stdout}{run.stderr}"
        )
    refusal = run.stdout.splitlines()[1]
    seen = {
        "refusal": refusal,
        "lacking": {},
        "peer_access": False,
        "fabric handles": False,
        "has_profiler_threads": False,
        "ignores_expandable": False,
    }
    support = survey(Device("cuda", environment={"torch": "2.11.0"}), lambda *arguments: seen)
    assert support.cannot.keys() & MODES == {"expandable"}
    with pytest.raises(Unsupported, match=r"pidfd_getfd: Operation not permitted.*CAP_SYS_PTRACE"):
        select_gpu({"settings": MODES["expandable"]}, Host("cuda", cannot=dict(support.cannot)))


WAIT_IN_2, WAIT_IN_1 = (Add(tensor=0, waiter=process) for process in (2, 1))
EXIT, KILL = Exit(process=2), Kill(process=2)


@pytest.mark.parametrize(
    ("steps", "reopens"),
    [
        ([WAIT_IN_2, EXIT, WAIT_IN_1], True),
        ([WAIT_IN_2, EXIT, WAIT_IN_2], True),
        ([WAIT_IN_2, KILL, WAIT_IN_1], False),
        ([WAIT_IN_1, WAIT_IN_2, EXIT, WAIT_IN_1], False),
        ([WAIT_IN_2, EXIT, replace(WAIT_IN_1, new_events=True)], False),
        ([WAIT_IN_2, EXIT, replace(WAIT_IN_1, waiters_event=True)], False),
    ],
)
def test_only_an_event_that_is_opened_after_another_closed_it_is_avoided(steps, reopens):
    call = {"settings": MODES["classic"], "steps": to_data([saved.allocate(0, 0, 1000), *steps])}
    assert SEQUENCE.facts(call)["reopens_event"]() == reopens
