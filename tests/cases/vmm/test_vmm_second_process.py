"""When a second process serves another call, and when it must not."""

import pytest

from gpucts.host import Host
from gpucts.verdict import Verdict
from gpucts_cases.vmm.generate import scenarios
from gpucts_cases.vmm.generate.invalid_steps import MISUSE, after_setup, read_of_new_memory
from gpucts_cases.vmm.judge import judge_outside_contract, judge_sequence
from gpucts_cases.vmm.worker import programs, spare

CALLS = {
    "valid": scenarios.call_of(scenarios.shared_both_ways),
    "refused": after_setup(MISUSE["map_over_mapping"]),
    "accepted": read_of_new_memory(),
}


class Counting(Host):
    def __init__(self):
        super().__init__("cpu")
        self.peers = []

    def spawn(self, *arguments):
        self.peers.append(Host("cpu").spawn(*arguments))
        return self.peers[-1]


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(spare, "_spares", [])
    yield (host := Counting())
    for peer in host.peers:
        peer.kill()


def run(kind, host):
    call, verdict = CALLS[kind], Verdict()
    if kind == "valid":
        judge_sequence(call, programs.run_sequence(call, host), verdict)
    else:
        judge_outside_contract(call, seen := programs.run_outside_contract(call, host), verdict)
        assert bool(seen["program"].steps[-2].error) == (kind == "refused")
    assert not verdict.mismatches


@pytest.mark.parametrize(
    ("kinds", "started"),
    [
        (["valid", "valid", "refused", "refused", "accepted"], 1),
        (["refused", "valid"], 2),
        (["accepted", "refused"], 2),
    ],
)
def test_it_is_used_again_unless_misuse_could_be_blamed_on_the_next_call(host, kinds, started):
    for kind in kinds:
        run(kind, host)
    assert len(host.peers) == started


def test_one_that_died_between_calls_fails_neither(host):
    run("valid", host)
    host.peers[0].kill()
    run("valid", host)
    assert len(host.peers) == 2
