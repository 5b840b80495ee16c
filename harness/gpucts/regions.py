"""Regions (the inputs that a known defect covers) and ceilings (how wrong it may be), in terms of facts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from gpucts_reference.interval import Bools, Interval
from gpucts_reference.problems import Problem

Facts = Mapping[str, Any]
"""Facts by name. Each is one value, an array that broadcasts to the result, or a function that returns it."""


@dataclass(frozen=True)
class Fact:
    """Declares a named property of an input or an element, such as its dtype, that a region can test."""

    kind: type[bool] | type[float] | type[str] | type[Interval]
    """An Interval is a model of what a defective kernel returns, for use as a ceiling."""
    meaning: str
    uses: Mapping[object, str] = field(default_factory=dict)
    """For `draft known`: the word of an entry's `uses` that a value implies, as in {True: "graphs"}."""


class LazyFacts:
    """Computes each fact at most once, and only if a region asks for it."""

    def __init__(self, *layers: Facts) -> None:
        self._values = {name: value for layer in layers for name, value in layer.items()}

    def get(self, name: str) -> Any:
        if callable(self._values.get(name)):
            self._values[name] = self._values[name]()
        return self._values.get(name)


def problem_facts(problem: Problem | None) -> Facts:
    if problem is None:
        return {}
    fields = {"code": problem.code(), **vars(problem)}
    return {f"problem.{name}": value for name, value in fields.items()}


class Range(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    min: float = -np.inf
    max: float = np.inf
    above: float | None = None
    below: float | None = None

    def holds(self, value: Any) -> Any:
        # As float64, so that a bound is not rounded to the fact's own type.
        value = np.asarray(value, dtype=np.float64)
        inside = (value >= self.min) & (value <= self.max)
        inside &= True if self.above is None else value > self.above
        return inside & (True if self.below is None else value < self.below)


@dataclass(frozen=True)
class OneOf:
    choices: tuple[bool | float | str, ...]

    def holds(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.casefold() in self.choices
        return value in self.choices if isinstance(value, int) else np.isin(value, self.choices)


@dataclass(frozen=True)
class Region:
    """A set of inputs. An input is inside if it meets all the conditions of at least one box."""

    boxes: tuple[Mapping[str, Range | OneOf], ...]

    def concerns(self, quantity: str) -> bool:
        return any("quantity" not in box or box["quantity"].holds(quantity) for box in self.boxes)

    def holds(self, facts: LazyFacts) -> Bools:
        union: Any = False
        for box in self.boxes:
            inside: Any = True  # most facts are single values, on which NumPy is slow
            for name, condition in box.items():
                value = facts.get(name)
                inside = inside & (value is not None and condition.holds(value))
                if inside is False or (inside is not True and not inside.any()):
                    break
            union = union | inside
        return np.asarray(union)


@dataclass(frozen=True)
class Ceiling:
    """How wrong a known defect may be. A result that any one field allows is an expected failure."""

    absolute: float = 0
    relative: float = 0
    tolerances: float = 0
    values: tuple[float, ...] = ()
    model: str | None = None
    messages: tuple[str, ...] = ()
    """For a failure without numbers: its message must contain one of these texts."""
    problem: Region | None = None
    """Conditions on the code and the fields of a checker's problem."""
    steer: tuple[str, ...] = ()
    """If set, inputs in the region are not run at all. The defect's reproducer may fail in these ways."""

    @property
    def is_for_numbers(self) -> bool:
        return not (self.messages or self.problem)

    def describes(self, message: str, problem: Problem | None) -> bool:
        """Returns whether this ceiling allows a failure that has no numbers."""
        if self.problem and self.problem.holds(LazyFacts(problem_facts(problem))):
            return True
        return any(text in message for text in self.messages)

    def intervals(self, allowed: Interval, facts: LazyFacts, where: Any = ...) -> list[Interval]:
        """Returns the intervals that the defect may produce for the elements `where` of `allowed`."""
        part = allowed[where]
        found = [Interval.exactly(value) for value in self.values]
        if self.absolute or self.relative or self.tolerances:
            with np.errstate(all="ignore"):
                slack = np.fmax(self.absolute, self.relative * np.abs(part.value))
                below = np.fmax(slack, max(self.tolerances - 1, 0) * (part.value - part.low))
                above = np.fmax(slack, max(self.tolerances - 1, 0) * (part.high - part.value))
                found.append(Interval.between(part.value, part.low - below, part.high + above))
        if self.model and (model := facts.get(self.model)) is not None:
            found.append(model[where] if model.value.ndim else model)
        return found
