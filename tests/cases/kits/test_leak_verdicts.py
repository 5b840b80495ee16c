"""The leak rule in real processes, from the rounds to the verdict."""

import mmap
import os
import random
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpucts.host import Host, Unsupported
from gpucts.verdict import Verdict
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.worker.counters import DEVICE_MEMORY, LeakResult, process_counters
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS, find_leaks, follow_up


class Losing:
    """The card is a folder with a file for each process, and one for a tenant. The dead hold nothing."""

    def __init__(self, call, host):
        self.loses, self.card, self.kept = call["loses"], Path(call["card"]), []

    def run_round(self):
        if self.loses == "fds":
            self.kept.append(open(os.devnull))  # noqa: SIM115
        elif self.loses == "address space":
            self.kept.append(mmap.mmap(-1, 2**21))
        elif self.loses:
            with open(self.card / ("self" if self.loses == "to a tenant" else str(os.getpid())), "a") as file:
                file.write("2")

    def read_counters(self):
        living = (file for file in self.card.iterdir() if Path("/proc", file.name).exists())
        return process_counters() | {DEVICE_MEMORY: sum(file.stat().st_size for file in living) * 2**21}

    def close(self):
        for each in self.kept:
            each.close()


def verdict_on(loses, card):
    call = {"loses": loses, "card": str(card), "rounds": 3}
    with closing(Losing(call, host := Host("cpu"))) as rounds:
        judge_leaks({"leaks": find_leaks(rounds, call, host)}, verdict := Verdict())
    return verdict


def test_healthy_rounds_pass_with_enough_samples_whatever_the_call_says(tmp_path):
    verdict = verdict_on(None, tmp_path)
    assert not verdict.mismatches
    assert verdict.tally.judged["rounds"] >= 3 * LEAST_ROUNDS


def test_the_card_is_taken_after_the_warm_up_and_before_the_first_reading():
    events = []
    rounds = SimpleNamespace(
        run_round=lambda: events.append("round"),
        read_counters=lambda: events.append("reading") or {DEVICE_MEMORY: 0},
    )
    find_leaks(rounds, {}, SimpleNamespace(take_card=lambda: events.append("card")))
    assert events[:3] == ["round", "card", "reading"]


@pytest.mark.parametrize(
    ("counter", "amount"), [("fds", "1"), ("address space", "2 MiB"), (DEVICE_MEMORY, "2 MiB")]
)
def test_a_leak_is_named_with_its_size(tmp_path, counter, amount):
    (mismatch,) = verdict_on(counter, tmp_path).mismatches
    assert mismatch.message.startswith(f"leak of {counter}: it rose by typically {amount} in")


def test_a_tenant_that_grows_whenever_we_work_gives_a_skip(tmp_path):
    with pytest.raises(Unsupported, match="did not come back when their process ended"):
        verdict_on("to a tenant", tmp_path)


@pytest.mark.parametrize(
    ("loses", "found"), [(None, []), ("to a tenant", []), ("fds", ["fds"]), (DEVICE_MEMORY, [DEVICE_MEMORY])]
)
def test_work_that_ran_once_is_followed_up_to_a_leak_or_to_nothing(tmp_path, loses, found):
    call = {"loses": loses, "card": str(tmp_path)}
    with closing(Losing(call, host := Host("cpu"))) as rounds:
        before = rounds.read_counters()
        rounds.run_round()
        assert [*follow_up(rounds, before, 2**21, call, host)] == found


@pytest.mark.parametrize(("rises", "rounds"), [([0], 0), ([-2], 0), ([500], 0), ([2, 0], 1), ([2, 4, 2], 2)])
def test_a_card_that_tenants_move_costs_few_rounds(rises, rounds):
    levels, taken = accumulate(rises), []
    moved = SimpleNamespace(
        read_counters=lambda: {DEVICE_MEMORY: next(levels) * 2**20}, run_round=lambda: taken.append(1)
    )
    assert follow_up(moved, {DEVICE_MEMORY: 0}, 2**25, {}, Host("cpu")) == {}
    assert len(taken) == rounds


def loss_in(mebibytes):
    """What the region of a known leak is told, in MiB a round."""
    levels, told = [level * 2**20 for level in mebibytes], []
    found = LeakResult("leak", 1, 1, [2**30], levels)
    judge_leaks({"leaks": {"address space": found}}, Verdict(), facts=lambda _, loss: told.append(loss) or {})
    return told[0] / 2**20


def test_stacks_and_heaps_do_not_carry_a_known_leak_over_its_ceiling():
    draw = random.Random(0)
    for _ in range(2000):
        heaps = draw.sample(range(22), draw.randrange(3))
        noise = [8 * draw.randrange(8) + 64 * sum(at > heap for heap in heaps) for at in range(22)]
        assert loss_in(36 * at + extra for at, extra in enumerate(noise)) <= 36
        assert loss_in(72 * at + extra for at, extra in enumerate(noise)) > 36
        assert loss_in(36 * at + 1024 * (at // 6) + extra for at, extra in enumerate(noise)) > 36


@pytest.mark.parametrize("every", range(1, 7))
def test_a_small_or_uneven_leak_shows_on_top_of_a_known_one(every):
    assert loss_in(36 * at for at in range(22)) == 36
    assert loss_in(36 * at + 2 * (at // every) for at in range(22)) > 36
