"""The classes with which the author of an elementwise operator declares it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gpucts.host import Call
from gpucts.regions import Facts
from gpucts_reference import conditioning
from gpucts_reference.conditioning import Formula
from gpucts_reference.formats import FORMATS, Format
from gpucts_reference.interval import Bools, Floats, Interval

Family = Callable[[Generator, int, Format], Sequence[Floats] | Floats]
"""Draws the given number of points, as one array for each argument."""

DIFFERENTIABLE_FORMS = ("function", "special", "method", "in_place")
IS_USERS = "is user's"
"""A key that is added to a call for its check, if a user's own function ran it."""


@dataclass(frozen=True)
class Domain:
    """The range from which an argument is drawn. Special values are tried even if they lie outside it."""

    low: float = -math.inf
    high: float = math.inf
    branch_points: Sequence[float] = ()
    """Zeros, poles, and the places where a kernel changes its method."""


@dataclass(frozen=True)
class Function:
    """The reference formulas of one function, on NumPy arrays of long doubles."""

    value: Formula
    derivatives: Mapping[str, Formula] = field(default_factory=dict)
    """By the argument's name. For an argument that is left out, torch must raise or be right."""
    title: str | None = None
    """The name in messages, if it differs from the operator's."""
    second_derivatives: Mapping[str, Formula] = field(default_factory=dict)
    """The derivatives of the last of `derivatives`, by the argument's name.

    Without them, second derivatives are only checked coarsely at a few points.
    """


@dataclass(frozen=True)
class Elementwise:
    """Declares an operator in one file, as `OPERATOR`. The file's function `kernel` is checked against it."""

    reference: Formula
    """Takes one NumPy array for each argument, and returns the right results."""
    domains: Mapping[str, Domain]
    """The domain of each argument, by its name and in the kernel's order."""
    derivatives: Mapping[str, Formula] = field(default_factory=dict)
    """By the argument's name. They take the same arrays as `reference`."""
    reference_error: float = conditioning.ROUNDINGS
    """How far the formulas themselves may be off, in float64 roundings. It is added to the tolerance."""
    long_double: bool = False
    """If set, the formulas get long doubles in place of float64, and must be exact to float64's precision."""


class Points:
    """The allowed results at the points of one call, and the facts that known defects can ask about them.

    An operator may subclass it to give its own tolerances or facts.
    """

    def __init__(self, operator: "Operator", call: Call) -> None:
        self.operator, self.call, self.number = operator, call, FORMATS[call["dtype"]]
        self.is_users = bool(call.get(IS_USERS))
        held = (self.held(name) for name in operator.domains)
        self.inputs = dict(zip(operator.domains, np.broadcast_arrays(*held), strict=True))
        is_nan = {f"{name}_is_nan": partial(np.isnan, values) for name, values in self.inputs.items()}
        self.facts: dict[str, Any] = {**is_nan, **self.inputs}

    def held(self, name: str) -> Floats:
        """Returns an array of the call with the values that the kernel sees, after rounding and promotion."""
        own = type_name(self.call, name)
        values = FORMATS[own].round(self.call[name]) if own in FORMATS else self.call[name].astype(own)
        return np.asarray(values if own == self.number.name else self.number.round(values), np.float64)

    def gradient_format(self, name: str) -> Format:
        """Returns the less precise of the argument's dtype, which its gradient has, and the result's."""
        return min(self.number, FORMATS[type_name(self.call, name)], key=lambda f: f.precision)

    def result(self, function: str) -> tuple[Interval, Facts]:
        formula = self.operator.functions[function].value
        return conditioning.allowed(formula, [*self.inputs.values()], self.number), self.facts

    def gradient(self, function: str, name: str) -> tuple[Interval, Facts]:
        declared, inputs = self.operator.functions[function], [*self.inputs.values()]
        formulas, number = (declared.value, declared.derivatives[name]), self.gradient_format(name)
        return conditioning.gradient(*formulas, inputs, self.held("upstream"), number), self.facts

    def regimes(self, function: str) -> Mapping[str, Bools]:
        """Returns, for each coverage goal in `Operator.examples`, which of the points meet it."""
        return {}


@dataclass(frozen=True)
class Operator:
    """An elementwise operator: its arguments, its reference formulas and how it can be called."""

    name: str
    run: str
    """Where its `Runner` is, as "module:name"."""
    domains: Mapping[str, Domain]
    """The domain of each argument, by its name and in the operator's order."""
    functions: Mapping[str, Function]
    """By the name of the result. If there are several, they take the same arguments and derivatives."""
    without: Sequence[str] = ()
    """The forms that the operator does not have. "out" stands for all forms that take `out=`."""
    sixteen_bits_on: Sequence[str] = ()
    """The backends that must support float16 and bfloat16. The others may reject them."""
    points: type[Points] = Points
    families: Mapping[str, Family] = field(default_factory=dict)
    """Replaces the families of points that follow from the domains. One must be called "moderate"."""
    everyday: Sequence[str] = ("moderate",)
    """The families used by the cases that test shapes and dtypes."""
    examples: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The coverage goals that a full run must reach, each with one float64 point that meets it."""
    edges: Sequence[float] = ()
    """The edges of the error maps' cells, if they should not follow from the domains."""

    @property
    def differentiable(self) -> list[str]:
        """The names of the arguments that have a declared derivative."""
        return list(next(iter(self.functions.values())).derivatives)

    @property
    def forms(self) -> list[str]:
        """The ways to call the operator, such as "method" or "out"."""
        with_out = ("out", "special_out", "out_resized", *(f"out_is_{name}" for name in self.domains))
        lacking = set(self.without)
        return [
            form
            for form in (*DIFFERENTIABLE_FORMS, *with_out)
            if form not in lacking and lacking.isdisjoint(form.split("_"))
        ]

    def written(self, form: str) -> str:
        """Returns the name of the tensor that receives the result: an argument's, or "out"."""
        if form == "in_place":
            return next(iter(self.domains))
        return form.partition("out_is_")[2] or "out"

    def arrays(self, call: Call) -> list[str]:
        return [name for name in (*self.domains, "upstream") if name in call]

    def shape(self, call: Call) -> tuple[int, ...]:
        return np.broadcast_shapes(*(call[name].shape for name in self.domains))


def type_name(call: Call, name: str) -> str:
    return str(call.get("types", {}).get(name, call["dtype"]))
