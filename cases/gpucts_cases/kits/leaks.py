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
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, DEVICE_MEMORY, FDS, LeakResult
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


def leak_worker(spec: WorkerSpec, reads_gpu: bool = True) -> WorkerSpec:
    """It gets the GPU to itself only after its observed pass and its warm-up."""
    exclusive = spec.exclusive or reads_gpu
    return replace(spec, patience=LEAK_PATIENCE, exclusive=exclusive, shares_at_first=not spec.exclusive)


def quiet_rounds(check: Check) -> int:
    """For a fixed call's "rounds". The more there are, the rarer a leak it sees."""
    return 100 if check.profile == "nightly" else 2 * LEAST_ROUNDS


def judge_leaks(
    observation: Observation,
    verdict: Verdict,
    quantity: str | None = None,
    facts: Callable[[str, float], Facts] = lambda counter, loss_per_round: {},
) -> None:
    """Call it last: it skips the input if a counter is undecided and nothing else is wrong."""
    results: dict[str, LeakResult] = observation["leaks"]
    undecided = []
    for counter, found in results.items():
        if found.outcome == "clear":
            verdict.count(found.rounds, "rounds")
        elif found.outcome == "leak":
            rises, rounds = found.rises, found.trial_rounds
            typical = median_low(rises)
            loss = min(typical * len(rises) / rounds, _least_slope(found.last_levels))
            leak = Leak(
                resource=next(
                    name for name in (FDS, ADDRESS_SPACE, DEVICE_MEMORY) if counter.startswith(name)
                ),
                counter=counter,
                typical_rise=typical,
                rises=len(rises),
                rounds=rounds,
                warm_up=found.rounds - rounds,
            )
            mismatch = Mismatch(quantity or counter, leak.sentence(), problem=leak)
            verdict.count(verdict.fail(mismatch, facts(counter, loss)), "checks")
        elif found.outcome == "held back":
            report_problem(HeldBack(counter=counter), verdict)
        else:
            undecided.append(f"a leak of {counter} could not be checked: {found.why_undecided}")
    if undecided and not verdict.mismatches:
        raise Unsupported("; ".join(undecided))


def _least_slope(levels: list[int]) -> float:
    """The loss per round. It errs low, so that noise cannot make a known leak look worse."""
    return max(_slope_of_the_best_fifth(levels), _low_slope_less_noise(levels))


def _slope_of_the_best_fifth(levels: list[int]) -> float:
    """The least slope over any fifth of the rounds. A thread's stack or a new heap lifts only some."""
    span = max(1, len(levels) // 5)
    return min(late - early for early, late in zip(levels, levels[span:], strict=False)) / span


def _low_slope_less_noise(levels: list[int]) -> float:
    """For a leak in bursts: the lower quartile of all slopes, less what noise may have added."""
    slopes = [(late - early) / (j - i) for (i, early), (j, late) in combinations(enumerate(levels), 2)]
    steps = [late - early for early, late in pairwise(levels)]
    return quantiles(slopes)[0] - (median_low(steps) - min(steps)) / 2
