"""Stored programs: their shape follows from the step classes, and they are shown a step a line."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import reduce
from operator import or_
from types import GenericAlias, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from gpucts_cases.kits.shapes import require, shape
from gpucts_cases.kits.steps.step import Between, Step, field_types

_SHOWN_STEPS = 12


def shape_of_steps(kinds: Iterable[type[Step[Any, Any]]], tables: Mapping[str, Any] | None = None) -> Any:
    """The type of a stored step of these kinds. `tables` has the shapes of the fields that hold a table."""
    return reduce(or_, (_shape_of(kind, tables or {}) for kind in kinds))


def _shape_of(kind: type[Step[Any, Any]], tables: Mapping[str, Any]) -> Any:
    keys = {}
    for field in fields(kind):
        key = field.name if field.default is MISSING else f"{field.name}?"
        keys[key] = tables.get(field.name) or _with_limits(field_types(kind)[field.name])

    def construct(step: dict[str, Any]) -> None:
        kind.parse([step])  # a step's __post_init__ checks that its fields go together

    return shape(keys, construct, op=kind.op)


def _with_limits(hint: Any) -> Any:
    """Turns each `Between` into msgspec's own form, which workers cannot import."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return reduce(or_, map(_with_limits, arguments))
    if origin is list:
        return GenericAlias(list, _with_limits(arguments[0]))
    if origin is not Annotated:
        return hint
    limits = [msgspec.Meta(ge=note.least, le=note.most) for note in arguments if isinstance(note, Between)]
    return Annotated[arguments[0], limits[0]] if limits else _with_limits(arguments[0])


def require_allowed(steps: Iterable[Step[Any, Any]], model: Any, skipping: bool = False) -> None:
    """Raises ValueError for the first step that is not allowed or, unless `skipping`, cannot run."""
    for number, step in enumerate(steps, 1):
        can_run = step.can_run(model)
        require(
            can_run or skipping, f"step {number}, {step.op}: what it uses is not there, or what it creates is"
        )
        require(not (objection := step.objection(model)), f"step {number}, {step.op}: {objection}")
        step.take(model)


def show_steps(title: str, steps: Sequence[Step[Any, Any]], most: int = _SHOWN_STEPS) -> str:
    """A long program is shown by its end, where it fails."""
    lines = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    if len(lines) > most:
        lines[: 1 - most] = [f"{len(lines) - most + 1} steps, then:"]
    return "\n".join([title, *lines])
