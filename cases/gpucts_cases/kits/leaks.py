"""Turns what worker/leaks.py found into a verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from statistics import median_low, quantiles

from gpucts.check import Check
from gpucts.host import Observation, Unsupported
from gpucts.regions import Facts
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import WorkerSpec
from gpucts_cases.kits.steps.lines import indented
from gpucts_cases.kits.steps.report import report_problem
from gpucts_cases.kits.worker.gauges import ADDRESS_SPACE, DEVICE_MEMORY, FDS
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS
from gpucts_reference.problems import ProblemOfRounds

LEAK_PATIENCE = 5
"""A leak call may sample for MOST_SECONDS, and then confirm in two more processes."""


@dataclass(frozen=True, kw_only=True)
class Leak(ProblemOfRounds):
    quantity = "leak"
    resource: str
    """fds, address space or device memory."""
    counter: str
    """The resource, and whose it is."""
    typical_rise: int
    rises: int
    rounds: int
    warm_up: int

    def sentence(self) -> str:
        amount = self.typical_rise if self.resource == FDS else f"{self.typical_rise / 2**20:.4g} MiB"
        return (
            f"leak of {self.counter}: it rose by typically {amount} in {self.rises} of {self.rounds} rounds"
        )

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        yield "levels = []"
        yield f"for _ in range({1 + self.warm_up + self.rounds}):"
        yield from indented([*one_round, f"levels.append(({counters})[{self.counter!r}])"])
        yield f"growth = levels[-1] - levels[{self.warm_up}]  # the rounds before are a warm-up"
        yield f"assert growth < {self.typical_rise * self.rises // 2}, levels"


@dataclass(frozen=True, kw_only=True)
class HeldBack(ProblemOfRounds):
    """A release is put off until the next round."""

    quantity = "held back"
    doubles_memory = True
    counter: str

    def sentence(self) -> str:
        return f"{self.counter} is held back: more stays in use after a round with twice the memory"

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        level = f"({counters})[{self.counter!r}]"
        yield "surpluses = []"
        yield "for _ in range(10):"
        yield from indented([*doubled_round, f"after_doubled = {level}"])
        yield from indented([*one_round, f"surpluses.append(after_doubled - {level})"])
        yield "assert min(surpluses) < 2**20, surpluses"


LEAK_PROBLEMS = (Leak, HeldBack)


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
            leak = Leak(
                resource=next(name for name in (FDS, ADDRESS_SPACE, DEVICE_MEMORY) if gauge.startswith(name)),
                counter=gauge,
                typical_rise=typical,
                rises=len(rises),
                rounds=rounds,
                warm_up=found["rounds"] - rounds,
            )
            mismatch = Mismatch(quantity or gauge, leak.sentence(), problem=leak)
            verdict.count(verdict.fail(mismatch, facts(gauge, loss)), "checks")
        elif found["outcome"] == "held back":
            report_problem(HeldBack(counter=gauge), verdict)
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
