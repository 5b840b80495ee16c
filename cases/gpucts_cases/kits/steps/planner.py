"""The base of generators that plan a program against a model, from one seed."""

from collections.abc import Callable, Iterable
from random import Random
from typing import Any, Generic, TypeVar

from hypothesis import strategies as st

from gpucts.host import Call
from gpucts_cases.kits.steps.step import AnyStep, to_data

SEEDS = st.integers(0, 2**64).filter(lambda seed: seed.bit_length() > 16)
"""Not the small ones, with which Hypothesis would begin every run."""

T = TypeVar("T")
Moves = list[Callable[[], None]]
"""A move adds a step, or a few that belong together. It is listed as often as it should come up."""


class StepPlanner(Generic[AnyStep]):
    """Hypothesis draws only the seed, since its own choices are too plain for a smoke run's few inputs."""

    def __init__(self, seed: int, settings: dict[str, Any]) -> None:
        self.random, self.settings = Random(seed), settings
        self.steps: list[AnyStep] = []
        self.details = Random(f"details of {seed}")
        """For choices that leave the rest of a seed's program as it is."""

    @classmethod
    def calls(cls, settings: dict[str, Any], length: int, **options: Any) -> st.SearchStrategy[Call]:
        return SEEDS.map(lambda seed: cls(seed, settings, **options).plan(length))

    def plan(self, length: int) -> Call:
        while len(self.steps) < length:
            self.pick(self.moves())()
        return self.call()

    def call(self) -> Call:
        return {"settings": self.settings, "steps": to_data(self.steps)}

    def moves(self) -> Moves:
        """Those that are possible now."""
        raise NotImplementedError

    def pick(self, choices: Iterable[T]) -> T:
        return self.random.choice(list(choices))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def other_spelling(self) -> bool:
        """Chooses between two APIs that do the same."""
        return self.details.random() < 0.5
