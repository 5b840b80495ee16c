"""The leak rule's error rates, by simulation on noise recorded from a GPU. Exits 1 on any false alarm.

python benchmarks/leak_rule.py [RUNS]
"""

import bisect
import itertools
import json
import lzma
import random
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

from gpucts_cases.kits.worker import leaks
from gpucts_cases.kits.worker.counters import DEVICE_MEMORY

NOISE = Path(__file__).resolve().parents[1] / "tests/cases/kits/leak_noise.json.xz"
MIB = 2**20
ROUND_SECONDS = 0.009  # the longest that was recorded
TENANTS = ("idle", "recorded", "recorded, 30 times as fast", "growing in steps", "growing once a round")


class Simulation:
    """Rounds on a clock of their own. Each counter gains what its iterator gives in each round."""

    def __init__(self, gains, seed, tenant=None, round_seconds=ROUND_SECONDS):
        self.gains, self.tenant, self.round_seconds = gains, tenant, round_seconds
        self.random = random.Random(seed)
        self.levels, self.now = dict.fromkeys(gains, 0), 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def run_round(self):
        self.now += self.round_seconds * (0.9 + 0.7 * self.random.random() ** 8)  # some overrun their slot
        for counter, gains in self.gains.items():
            self.levels[counter] += next(gains, 0)

    def read_counters(self):
        if self.tenant and DEVICE_MEMORY in self.levels:
            return self.levels | {DEVICE_MEMORY: self.levels[DEVICE_MEMORY] + self.tenant(self.now)}
        return self.levels

    def counters(self, quiet=0):
        return leaks.sample_counters(self, quiet, self, self.random)


def tenant_named(name, noise, chance, round_seconds):
    """Maps the time to the memory that others hold."""
    offset, pace = chance.uniform(0, 100), chance.uniform(0.3, 30) * round_seconds
    times, levels = zip(*noise["tenant"], strict=True)

    def recorded(speed):
        return lambda now: levels[bisect.bisect(times, (offset + now * speed) % times[-1]) - 1]

    def growing(seconds):
        return lambda now: int((offset + now) / seconds) * 2 * MIB

    tenants = None, recorded(1), recorded(30), growing(pace), growing(round_seconds)
    return tenants[TENANTS.index(name)]


def resampled(gains, chance):
    """A counter's recorded gains, as they came or drawn at random, so that its warm-up never ends."""
    return itertools.cycle(gains) if chance.random() < 0.5 else iter(lambda: chance.choice(gains), None)


def healthy_call(noise, workload, tenant, seed):
    chance, recorded = random.Random(seed), noise["idle"][workload]
    seconds = recorded["round seconds"]
    gains = {counter: resampled(each, chance) for counter, each in recorded["gains"].items()}
    rounds = Simulation(gains, chance.random(), tenant_named(tenant, noise, chance, seconds), seconds)
    return rounds.counters(quiet=chance.choice([24, 24, 48, 100]))


def outcome_of(counters):
    outcomes = {counter.outcome for counter in counters.values()}
    return "leak" if "leak" in outcomes else "clear" if outcomes == {"clear"} else "skipped"


def healthy_outcomes(noise, tenant, runs):
    """A run is one call of each workload, on all its counters."""
    calls = enumerate(itertools.product(range(runs), noise["idle"]))
    return Counter(outcome_of(healthy_call(noise, name, tenant, f"{tenant} {n}")) for n, (_, name) in calls)


def false_alarms(noise, runs):
    """Also with lower scores than the rule's, where alarms are frequent enough to compare with the bound."""
    alarms, leads = 0, (2, 4, 6)
    print(
        f"{'other process':28} {'calls':>7} {'alarms':>6} {'skipped':>8}   alarm rate at a score of {leads}"
    )
    for tenant in TENANTS:
        outcomes, lowered = healthy_outcomes(noise, tenant, runs // len(TENANTS)), []
        for lead in leads:
            with mock.patch.object(leaks, "SCORE_TO_FAIL", lead):
                found = healthy_outcomes(noise, tenant, 200)
            lowered.append(f"{found['leak'] / found.total():.4f}")
        calls, alarms = outcomes.total(), alarms + outcomes["leak"]
        print(f"{tenant:28} {calls:7} {outcomes['leak']:6} {outcomes['skipped'] / calls:8.1%}  ", *lowered)
    print(f"{'the bound':53}", *(f"{3**-lead:.4f}" for lead in leads))
    print(f"{alarms} false alarms in {runs} runs")
    return alarms


def leak_patterns(chance, unit):
    def one_in(rounds):
        return (unit * (chance.random() < 1 / rounds) for _ in itertools.count())

    def every(rounds):
        return itertools.islice(itertools.cycle([unit] + [0] * (rounds - 1)), chance.randrange(rounds), None)

    return {
        "every round": every(1),
        "uneven": (unit * amount for amount in itertools.cycle([5, 3, 5, 8, 13])),
        "growing": (unit * number**2 for number in itertools.count(1)),
        "one stream of two": every(2),
        "every 10th round": every(10),
        "every 20th round": every(20),
        "1 round in 10, at random": one_in(10),
        "1 round in 20, at random": one_in(20),
        "1 round in 50, at random": one_in(50),
    }


def leaking_call(noise, pattern, counter, tenant, quiet, seed):
    chance = random.Random(seed)
    gains = {counter: leak_patterns(chance, 1 if counter == "fds" else 2 * MIB)[pattern]}
    tenant = tenant_named(tenant, noise, chance, ROUND_SECONDS)
    return outcome_of(Simulation(gains, chance.random(), tenant).counters(quiet))


def detections(noise, calls=200):
    columns = {
        "own, 24": ("fds", "idle", 24),
        "own, 48": ("fds", "idle", 48),
        "own, 100": ("fds", "idle", 100),
        "GPU, 48": (DEVICE_MEMORY, "idle", 48),
        "GPU, 100": (DEVICE_MEMORY, "idle", 100),
        "shared GPU, 48": (DEVICE_MEMORY, "recorded", 48),
    }
    print(f"\n{'found (skipped)':28}" + "".join(f"{title:>15}" for title in columns))
    for pattern in leak_patterns(random.Random(0), 1):
        found = [
            Counter(leaking_call(noise, pattern, *column, seed) for seed in range(calls))
            for column in columns.values()
        ]
        cells = [f"{each['leak'] / calls:.0%} ({each['skipped'] / calls:.0%})" for each in found]
        print(f"{pattern:28}" + "".join(f"{cell:>15}" for cell in cells))


def load_noise():
    noise = json.loads(lzma.decompress(NOISE.read_bytes()))
    for recorded in noise["idle"].values():
        recorded["gains"] = {
            counter: np.diff(levels).tolist() for counter, levels in recorded["gauges"].items()
        }
    return noise


def main(runs=3000):
    noise = load_noise()
    print(f"noise recorded on {noise['recorded on']}")
    alarms = false_alarms(noise, int(runs))
    detections(noise)
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
