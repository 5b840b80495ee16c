"""What the author of an elementwise operator declares."""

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
"""Draws that many points, as one array for each argument."""

DIFFERENTIABLE_FORMS = ("function", "special", "method", "in_place")


@dataclass(frozen=True)
class Domain:
    """Where an argument is drawn from. Special values are tried even if they lie outside."""

    low: float = -math.inf
    high: float = math.inf
    branch_points: Sequence[float] = ()
    """Zeros, poles, and the places where a kernel changes its method."""


@dataclass(frozen=True)
class Function:
    value: Formula
    derivatives: Mapping[str, Formula] = field(default_factory=dict)
    """By argument. A derivative that is left out must be refused or right."""
    title: str | None = None
    """For messages, if not the operator's name."""
    second_derivatives: Mapping[str, Formula] = field(default_factory=dict)
    """Those of the last derivative, by argument. Without them, a few points are checked coarsely."""


class Points:
    """What is allowed at the points of one call, and the facts about each. An operator may subclass it."""

    def __init__(self, operator: "Operator", call: Call) -> None:
        self.operator, self.call, self.number = operator, call, FORMATS[call["dtype"]]
        held = (self.held(name) for name in operator.domains)
        self.inputs = dict(zip(operator.domains, np.broadcast_arrays(*held), strict=True))
        is_nan = {f"{name}_is_nan": partial(np.isnan, values) for name, values in self.inputs.items()}
        self.facts: dict[str, Any] = {**is_nan, **self.inputs}

    def held(self, name: str) -> Floats:
        """An array of the call as the kernel gets it."""
        own = type_name(self.call, name)
        values = FORMATS[own].round(self.call[name]) if own in FORMATS else self.call[name].astype(own)
        return np.asarray(values if own == self.number.name else self.number.round(values), np.float64)

    def gradient_format(self, name: str) -> Format:
        """A gradient has its argument's type, so the narrower of that and the result's decides."""
        return min(self.number, FORMATS[type_name(self.call, name)], key=lambda f: f.precision)

    def result(self, function: str) -> tuple[Interval, Facts]:
        formula = self.operator.functions[function].value
        return conditioning.allowed(formula, [*self.inputs.values()], self.number), self.facts

    def gradient(self, function: str, name: str) -> tuple[Interval, Facts]:
        declared, inputs = self.operator.functions[function], [*self.inputs.values()]
        formulas, number = (declared.value, declared.derivatives[name]), self.gradient_format(name)
        return conditioning.gradient(*formulas, inputs, self.held("upstream"), number), self.facts

    def regimes(self, function: str) -> Mapping[str, Bools]:
        """The points in each regime of `Operator.examples`."""
        return {}


@dataclass(frozen=True)
class Operator:
    name: str
    run: str
    """Where its `Runner` is, as "module:name"."""
    domains: Mapping[str, Domain]
    """By argument, in the operator's order."""
    functions: Mapping[str, Function]
    """One, or several with the same arguments and derivatives, by the name that their results get."""
    without: Sequence[str] = ()
    """Forms that it does not have. "out" stands for all that take `out=`."""
    sixteen_bits_on: Sequence[str] = ()
    """Backends that must have the 16-bit types. The others may refuse them."""
    points: type[Points] = Points
    families: Mapping[str, Family] = field(default_factory=dict)
    """In place of those that follow from the domains. One must be called "moderate"."""
    everyday: Sequence[str] = ("moderate",)
    """The families for calls that are about shapes and types."""
    examples: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """One float64 point in each regime that a run must reach."""
    edges: Sequence[float] = ()
    """Of the error maps' cells, in place of those that follow from the domains."""

    @property
    def differentiable(self) -> list[str]:
        return list(next(iter(self.functions.values())).derivatives)

    @property
    def forms(self) -> list[str]:
        into = ("out", "special_out", "out_resized", *(f"out_is_{name}" for name in self.domains))
        every = (*DIFFERENTIABLE_FORMS, *into)
        return [form for form in every if not {form, *form.split("_")} & {*self.without}]

    def written(self, form: str) -> str:
        """The tensor that receives the result."""
        return next(iter(self.domains)) if form == "in_place" else form.partition("out_is_")[2] or "out"

    def arrays(self, call: Call) -> list[str]:
        return [name for name in (*self.domains, "upstream") if name in call]

    def shape(self, call: Call) -> tuple[int, ...]:
        return np.broadcast_shapes(*(call[name].shape for name in self.domains))


def type_name(call: Call, name: str) -> str:
    return str(call.get("types", {}).get(name, call["dtype"]))
