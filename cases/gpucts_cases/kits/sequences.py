"""Calls that are a list of steps: planning, reporting, showing and shrinking them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import reduce
from operator import getitem
from random import Random
from typing import Any, TypeVar, cast

from hypothesis import strategies as st

from gpucts.host import Call, Observation
from gpucts.verdict import Mismatch, Path, Verdict
from gpucts_cases.kits.shrinking import simpler_lists
from gpucts_reference.ipc import Step
from gpucts_reference.ipc.audit import Findings

_SHOWN_STEPS = 12
SEEDS = st.integers(0, 2**64).filter(lambda seed: seed.bit_length() > 16)
"""Not the small ones, with which Hypothesis would begin every run."""

T = TypeVar("T")
Moves = list[Callable[[], None]]


class StepPlanner:
    """Chooses among the moves that are possible, each listed as often as it should come up.

    Hypothesis draws only the seed: its own choices are too plain for the few examples of a smoke run.
    """

    def __init__(self, seed: int, settings: dict[str, Any]) -> None:
        self.random, self.settings = Random(seed), settings
        self.steps: list[Step] = []

    @classmethod
    def calls(cls, settings: dict[str, Any], length: int, **options: Any) -> st.SearchStrategy[Call]:
        return SEEDS.map(lambda seed: cls(seed, settings, **options).plan(length))

    def plan(self, length: int) -> Call:
        while len(self.steps) < length:
            self.pick(self.moves())()
        return {"settings": self.settings, "steps": self.steps}

    def moves(self) -> Moves:
        raise NotImplementedError

    def pick(self, choices: Iterable[T]) -> T:
        return self.random.choice(list(choices))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability


def report_audit(audit: Findings, observation: Observation, verdict: Verdict) -> None:
    """Stops at the first problem that no known defect excuses: what follows is mostly its consequence."""
    for regime, times in audit.regimes.items():
        verdict.reach(regime, times)
    for number, problem in audit.problems:
        at: Path = ("steps", number - 1, *problem.at)
        when = f"after step {number}"
        if number == 0:
            at, when = ("opening", *problem.at), "before the first step"
        elif number > len(observation["steps"]):
            at, when = ("closing", *problem.at), "after everything was freed"
        got = None
        with suppress(LookupError):
            got = reduce(getitem, at, cast(Any, observation))
        if verdict.fail(
            Mismatch(problem.kind, f"{when}: {problem.text}", at, (), got, problem.test),
            audit.facts.get(number),
        ):
            break
    wrong = {number for number, _ in audit.problems if 0 < number <= len(observation["steps"])}
    with verdict.aside() if audit.tainted else nullcontext():
        verdict.count(max(audit.judged - len(wrong), 0), "steps")


def show_fields(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in fields.items() if key != "op" and value is not None)


def show_steps(title: str, call: Call) -> str:
    lines = [
        f"{number}. {step['op']} {show_fields(step)}".rstrip() for number, step in enumerate(call["steps"], 1)
    ]
    if len(lines) > _SHOWN_STEPS:
        lines[: -_SHOWN_STEPS + 1] = [f"{len(lines) - _SHOWN_STEPS + 1} steps, then:"]
    return "\n".join([title, *lines])


def simpler_steps(
    call: Call, mismatch: Mismatch, plainer: Callable[[Step], Iterable[Step]]
) -> Iterator[list[Step]]:
    match mismatch.at:
        case ("steps", int(failed), *_) if failed + 1 < len(call["steps"]):
            yield call["steps"][: failed + 1]
    yield from simpler_lists(call["steps"], plainer)


def distinct(candidates: Iterable[list[T]], original: list[T]) -> Iterator[list[T]]:
    """Once impossible steps are dropped, many candidates come to the same, or to nothing."""
    tried = [original, []]
    for candidate in candidates:
        if candidate not in tried:
            tried.append(candidate)
            yield candidate
