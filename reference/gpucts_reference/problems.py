"""What a checker returns: a problem with a code and fields. Its sentence is only for people to read."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One way in which a step can go wrong. Known defects name it by its code and its fields.

    The class's name gives the code, so the names of classes and fields are part of the known-defect format.
    """

    quantity: ClassVar[str]
    """What was compared. Shrinking keeps to one quantity."""
    raises: ClassVar[str] = ""
    """If the problem is that the step raised an exception, its type. The script then needs no assertion."""
    guard: ClassVar[str] = ""
    """A context manager that takes the exception which the step was meant to raise, for the assertion."""
    shows_at_exit: ClassVar[bool] = False
    """The problem is the exit status of the whole program."""
    reads: ClassVar[Sequence[str]] = ()
    """Names that only the checks use, and that the assertion needs. The script keeps their lines."""

    @classmethod
    def code(cls) -> str:
        return re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    def sentence(self) -> str:
        raise NotImplementedError

    def before_step(self) -> Iterable[str]:
        """Lines that the script runs before the failing step, to remember what the assertion compares."""
        return ()

    def assertion(self) -> Iterable[str]:
        """Lines that the script runs after the failing step. They must pass on a correct implementation."""
        return ()


@dataclass(frozen=True, kw_only=True)
class ProblemOfRounds(Problem):
    """One that shows only when the steps are repeated."""

    doubles_memory: ClassVar[bool] = False
    """It needs the rounds with twice the memory."""

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterable[str]:
        """The script's loop over those lines, and its assertion. `counters` reads the resources in use."""
        raise NotImplementedError


def problems_in(*modules: ModuleType) -> list[type[Problem]]:
    """The public problem classes that these modules define."""
    return [
        value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Problem) and value.__module__ == module.__name__
        if not name.startswith("_") and hasattr(value, "quantity")
    ]


@dataclass
class Findings:
    """What the checkers found in one program. Its start has the number 0, and its cleanup the last."""

    problems: list[tuple[int, Problem]] = field(default_factory=list)
    """Each with the number of the step after which it showed."""
    facts: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By the number of a step, what the regions of known defects can ask about it."""
    goals_reached: Counter[str] = field(default_factory=Counter)
    steps_checked: int = 0
    unreliable: bool = False
    """A defect may have affected every step, so those that look right do not count towards a pass."""
