import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from gpucts.devices import Device
from gpucts.host import Host, Unsupported
from gpucts.verdict import Mismatch
from gpucts_cases.allocator.card import select_card
from gpucts_cases.allocator.plans import MODES, planner
from gpucts_cases.ipc import plans
from gpucts_cases.ipc.properties import SEQUENCE
from gpucts_cases.ipc.subsystem import survey
from gpucts_reference.ipc import Memory, Model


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


def test_plans_hold_every_kind_of_step_and_share_the_card():
    kinds = set()

    class Noting(planner(plans.Sharing, MODES["classic"])):
        def teardown(self):
            kinds.update(step["op"] for step in self.steps)
            assert not SEQUENCE.worker({"settings": self.options, "steps": self.steps}).exclusive

    run_state_machine_as_test(Noting, settings=settings(max_examples=6, stateful_step_count=100))
    assert kinds == {"allocate", "add", "export", "share", "receive", "drop", "collect"}


def test_a_sequence_shrinks_to_a_few_possible_steps():
    def fails(call):
        return any(step["op"] == "receive" for step in call["steps"])

    call = {"settings": MODES["classic"], "steps": plans.TOUR}
    while simpler := next(filter(fails, SEQUENCE.simpler(call, Mismatch("contents", ""))), None):
        call = simpler
    assert [step["op"] for step in call["steps"]] == ["allocate", "export", "receive"]


def test_an_impossible_step_is_refused():
    with pytest.raises(ValueError, match="step 1 is not possible"):
        Model().apply(plans.on(0, "receive"))


# A seccomp filter on the test's own child that answers pidfd_getfd with EPERM, as a container's would.
FORBIDDING = """
import ctypes, os, struct
from gpucts_cases.ipc.permission import refusal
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
    support = survey(Device("cuda"), lambda *arguments: {"refusal": refusal})
    assert support.can == ["classic handles"]
    with pytest.raises(Unsupported, match=r"pidfd_getfd: Operation not permitted.*CAP_SYS_PTRACE"):
        select_card({"settings": MODES["expandable"]}, Host("cuda", findings=dict(support.findings)))
