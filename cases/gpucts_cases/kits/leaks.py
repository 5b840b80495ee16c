"""Turns what worker/leaks.py found into a verdict."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, pairwise
from statistics import median_low, quantiles

from gpucts.check import Check
from gpucts.host import Observation, Unsupported
from gpucts.regions import Facts
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import WorkerSpec
from gpucts_cases.kits.worker.gauges import FDS
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS

LEAK_PATIENCE = 5
"""A leak call may sample for MOST_SECONDS, and then confirm in two more processes."""


def leak_worker(spec: WorkerSpec, reads_card: bool = True) -> WorkerSpec:
    """Its contexts, its judged pass and its warm-up need not keep other calls off the card."""
    exclusive = spec.exclusive or reads_card
    return replace(spec, patience=LEAK_PATIENCE, exclusive=exclusive, shares_at_first=not spec.exclusive)


def quiet_rounds(check: Check) -> int:
    """For a fixed call's "rounds". The more there are, the rarer a leak it sees."""
    return 100 if check.profile == "nightly" else 2 * LEAST_ROUNDS


def judge_leaks(
    observation: Observation,
    verdict: Verdict,
    quantity: str | None = None,
    facts: Callable[[str, float], Facts] = lambda gauge, loss_per_round: {},
) -> None:
    """Comes last in a judge, because it skips the call if a gauge is undecided and nothing else is wrong."""
    undecided = []
    for gauge, found in observation["leaks"].items():
        if found["outcome"] == "clear":
            verdict.count(found["rounds"], "rounds")
        elif found["outcome"] == "leak":
            rises, rounds = found["rises"], found["confirming rounds"]
            typical = median_low(rises)
            loss = min(typical * len(rises) / rounds, _least_slope(found["last levels"]))
            amount = typical if gauge.startswith(FDS) else f"{typical / 2**20:.4g} MiB"
            message = f"leak of {gauge}: it rose by typically {amount} in {len(rises)} of {rounds} rounds"
            at = ("leaks", gauge, "outcome")
            mismatch = Mismatch(quantity or gauge, message, at, (), "leak", "got == 'leak'")
            verdict.count(verdict.fail(mismatch, facts(gauge, loss)), "checks")
        elif found["outcome"] == "held back":
            message = f"{gauge} is held back: more stays in use after a round with twice the memory"
            at = ("leaks", gauge, "outcome")
            verdict.count(
                verdict.fail(Mismatch("held back", message, at, (), None, "got == 'held back'")), "checks"
            )
        else:
            undecided.append(f"a leak of {gauge} could not be judged: {found['outcome']}")
    if undecided and not verdict.mismatches:
        raise Unsupported("; ".join(undecided))


def _least_slope(levels: list[int]) -> float:
    """Exact for a steady loss, and low under noise, which must not carry a known leak over its ceiling."""
    return max(_slope_of_the_best_fifth(levels), _low_slope_less_noise(levels))


def _slope_of_the_best_fifth(levels: list[int]) -> float:
    """Thread stacks come and go, and a new heap stays, but neither lifts every fifth of the rounds."""
    span = max(1, len(levels) // 5)
    return min(late - early for early, late in zip(levels, levels[span:], strict=False)) / span


def _low_slope_less_noise(levels: list[int]) -> float:
    """Sees bursts that leave a fifth out. A burst never makes a step smaller than usual, but noise does."""
    slopes = [(late - early) / (j - i) for (i, early), (j, late) in combinations(enumerate(levels), 2)]
    steps = [late - early for early, late in pairwise(levels)]
    return quantiles(slopes)[0] - (median_low(steps) - min(steps)) / 2
