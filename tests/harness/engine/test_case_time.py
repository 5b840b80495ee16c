"""What counts as a case's own time, on a clock that only the test moves."""

from contextlib import contextmanager
from types import SimpleNamespace

from gpucts.check import Check
from gpucts.devices import Device
from gpucts.engine import health
from gpucts.engine.pool import Workers
from gpucts.record import Outcome
from gpucts.workers import WorkerSpec


def test_the_wait_for_the_card_is_left_out_of_each_case(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    @contextmanager
    def busy_card(*_):
        clock.now += 30
        yield

    def call(take_card):
        clock.now += 2

    monkeypatch.setattr(health, "time", clock)
    monkeypatch.setattr(health, "using_gpu", busy_card)
    tester = SimpleNamespace(device=Device("cpu"), health=health.Health(Workers(), Device("cpu"), 60))
    for calls in 1, 3:
        check = Check("a.case", SimpleNamespace(duration=None, profile="smoke"), tester, lambda: None)
        for _ in range(calls):
            tester.health.with_room(call, WorkerSpec())
        assert check.deliver(Outcome.SKIPPED, "", 32 * calls).result.seconds == 2 * calls
