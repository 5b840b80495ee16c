"""The leak rule on a simulated clock, with noise from a card. benchmarks/leak_rule.py does this at length."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpucts_cases.kits.worker import leaks
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, DEVICE_MEMORY, FDS

simulation = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/leak_rule.py")))
NOISE, MIB = simulation.load_noise(), 2**20
COUNTERS = (FDS, ADDRESS_SPACE, DEVICE_MEMORY)


@pytest.mark.parametrize("tenant", simulation.TENANTS)
def test_no_tenant_is_taken_for_a_leak(tenant):
    outcomes = simulation.healthy_outcomes(NOISE, tenant, runs=20)
    assert not outcomes["leak"]
    if tenant in ("idle", "recorded"):
        assert outcomes["clear"] > 0.95 * outcomes.total()
    if tenant == "growing once a round":
        assert not outcomes["clear"]


def test_a_tenant_in_step_gains_a_lead_as_rarely_as_the_bound_says(monkeypatch):
    monkeypatch.setattr(leaks, "SCORE_TO_FAIL", 2)
    outcomes = simulation.healthy_outcomes(NOISE, "growing once a round", runs=100)
    assert 0.5 * 3**-2 < outcomes["leak"] / outcomes.total() < 1.25 * 3**-2


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("pattern", ["uneven", "growing", "one stream of two", "every 20th round"])
def test_a_leak_is_found(pattern, counter):
    assert {simulation.leaking_call(NOISE, pattern, counter, "idle", 0, seed) for seed in range(5)} == {
        "leak"
    }


def test_a_steady_leak_is_found_beside_a_tenant():
    found = [simulation.leaking_call(NOISE, "uneven", DEVICE_MEMORY, "recorded", 0, n) for n in range(50)]
    assert found.count("leak") >= 45


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize(
    "gains", [[0, 0, 1], [0] * 20 + [900], [1] * 40, [64, 0, 0, 64] * 3, [0, 1] + [0] * 20 + [1]]
)
def test_growth_that_stops_passes(gains, counter):
    unit = 1 if counter == FDS else MIB
    rounds = simulation.Simulation({counter: (gain * unit for gain in gains)}, seed=0)
    assert simulation.outcome_of(rounds.counters()) == "clear"


def test_a_heap_that_grows_now_and_then_passes():
    gains = itertools.chain([0] * 20, [MIB], [0] * 20, itertools.cycle([MIB] + [0] * 69))
    assert simulation.outcome_of(simulation.Simulation({ADDRESS_SPACE: gains}, seed=0).counters()) == "clear"


def test_memory_that_is_freed_late_passes():
    rounds = simulation.Simulation(
        {counter: itertools.cycle([MIB] * 4 + [-4 * MIB]) for counter in COUNTERS}, seed=0
    )
    assert simulation.outcome_of(rounds.counters()) == "clear"


def test_a_quiet_call_stops_early_and_never_rests():
    rounds = simulation.Simulation({counter: iter(()) for counter in COUNTERS}, seed=0)
    rounds.sleep = None
    assert {len(counter.gains) for counter in rounds.counters(quiet=3).values()} == {leaks.LEAST_ROUNDS}


@pytest.mark.parametrize(
    ("returns", "tenant"), [(True, 0), (True, 500), (False, 0), (False, 500), (False, -500)]
)
def test_a_release_must_show_whatever_a_steady_tenant_does(returns, tenant, monkeypatch):
    level = 0

    def pass_time(seconds):
        nonlocal level
        level += tenant

    def release():
        nonlocal level
        level -= 200 * returns

    monkeypatch.setattr(leaks.time, "sleep", pass_time)
    assert leaks.gives_back(lambda: release, lambda: level, 100) == returns
