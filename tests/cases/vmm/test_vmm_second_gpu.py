"""The plans, device code and judge of the peer-access cases, on a fake pair of GPUs."""

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from gpucts.host import Host
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Verdict
from gpucts_cases.driver import NO_ACCESS, READ, READ_WRITE, DriverError
from gpucts_cases.vmm.generate import scenarios
from gpucts_cases.vmm.generate.machine import planner
from gpucts_cases.vmm.judge import judge_sequence
from gpucts_cases.vmm.subsystem import SEQUENCE
from gpucts_cases.vmm.worker import helpers
from gpucts_cases.vmm.worker.linux import LinuxStandIn
from gpucts_cases.vmm.worker.programs import run_sequence


class TwoGpus(LinuxStandIn):
    """Pages are always writable; each GPU's rights are kept and enforced here."""

    def __init__(self):
        super().__init__()
        self.rights = {}

    def map(self, address, size, handle, offset=0):
        super().map(address, size, handle, offset)
        super().set_access(address, size, READ_WRITE)
        self.rights[address] = [NO_ACCESS, NO_ACCESS]

    def set_access(self, address, size, access, device=None):
        for start in self._whole_mappings(address, size):
            self.rights[start][device or 0] = access

    def get_access(self, address, device=None):
        return self.rights[self._overlapping(address, 1)[0]][device or 0]


class Gpu:
    def __init__(self, memory, index):
        self.memory, self.index = memory, index

    def __getattr__(self, name):
        return getattr(self.memory, name)

    def make_current(self):
        self.memory.index = self.index

    def write(self, address, data):
        self.demand(address, len(data), READ_WRITE)
        self.memory.write(address, data)

    def read(self, address, size):
        self.demand(address, size, READ)
        return self.memory.read(address, size)

    def demand(self, address, size, access):
        assert self.memory.index == self.index, "another GPU is current"
        if any(self.rights[start][self.index] < access for start in self._overlapping(address, size)):
            raise DriverError("illegal address")


@pytest.fixture
def wrong(monkeypatch):
    memory = TwoGpus()
    gpus = [Gpu(memory, index) for index in range(2)]
    monkeypatch.setattr(helpers, "open_stand_in", lambda: gpus[0])
    monkeypatch.setattr(helpers, "open_driver", lambda backend, library, index: gpus[index])
    monkeypatch.setattr(helpers, "open_kernel", lambda gpu, image: gpu)

    def wrong(call):
        host = Host("cpu", findings={"peer_card": "1", "kernel_target": "fake"})
        judge_sequence(call, run_sequence(call, host), verdict := Verdict())
        return [mismatch.quantity for mismatch in verdict.mismatches]

    return wrong


def test_a_sound_pair_passes(wrong):
    calls = [scenarios.call_of(scenarios.peer_flags), scenarios.call_of(scenarios.peer_growth)]
    machine = type(
        "Kept", (planner("peer", "kernels"),), {"teardown": lambda self: calls.append(self.call())}
    )
    run_state_machine_as_test(machine, settings=settings(max_examples=10, stateful_step_count=20))
    assert all(read_call(SEQUENCE, call) for call in calls)
    assert any(step.get("peer") and "by" in step for call in calls[2:] for step in call["steps"])
    assert [wrong(call) for call in calls] == [[]] * len(calls)


def test_a_grant_to_the_wrong_gpu_is_found(wrong, monkeypatch):
    real = TwoGpus.set_access
    monkeypatch.setattr(TwoGpus, "set_access", lambda self, *arguments: real(self, *arguments[:3], 0))
    assert wrong(scenarios.call_of(scenarios.peer_flags)) == ["access"]
