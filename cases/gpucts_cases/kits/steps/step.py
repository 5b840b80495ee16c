"""One definition of a step: its fields, its effect on the model, and the lines that it runs.

Workers import this and every step class, so they need only the standard library.
"""

import functools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Generic, TypeVar, get_type_hints

Model = TypeVar("Model")
Effects = TypeVar("Effects")
AnyStep = TypeVar("AnyStep", bound="Step[Any, Any]")


@dataclass(frozen=True)
class Between:
    """In a field's type: the least and the most that a stored step may have there."""

    least: int
    most: int | None = None


@dataclass(frozen=True)
class Uses:
    """In a field's type: it names something that must exist. `kind` is the model's table of such things."""

    kind: str


@dataclass(frozen=True)
class Creates:
    """In a field's type: it names something new."""

    kind: str


Whole = Annotated[int, Between(0)]
Positive = Annotated[int, Between(1)]


@dataclass(frozen=True, kw_only=True)
class Step(Generic[Model, Effects]):
    """A direct subclass is the base of one step language, and each public subclass of that is a step.

    A field's default is what it shrinks to, and is left out when the step is stored or shown.
    """

    op: ClassVar[str]
    """The step's name in stored programs. By default it is the class's name in snake case."""
    kinds: ClassVar[dict[str, type[Any]]]
    """The steps of this language, by `op`."""

    thread: Annotated[int, Between(0, 3)] = 0
    """Threads take turns, one step at a time. See threads.py for their numbers."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Step in cls.__bases__:
            cls.kinds = {}
        elif not cls.__name__.startswith("_"):
            cls.op = vars(cls).get("op") or re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
            cls.kinds[cls.op] = cls

    def apply(self, model: Model) -> Effects:
        """Changes the model as the step changes the real thing. Checkers read the effects."""
        raise NotImplementedError

    def code(self, model: Model) -> Iterable[str]:
        """The lines that the worker runs and a script shows. The model is as it was before the step."""
        raise NotImplementedError

    def objection(self, model: Model) -> str | None:
        """Why no correct program would take this step here, if that is so."""
        return None

    def can_run(self, model: Model) -> bool:
        """Whether what the step uses exists, and what it creates does not."""
        for field, reference in _references(self._kind):
            name = getattr(self, field)
            exists = name in self.existing(model, reference.kind)
            if name is not None and exists != isinstance(reference, Uses):
                return False
        return True

    def existing(self, model: Model, kind: str) -> Container[Any]:
        names: Container[Any] = getattr(model, kind)
        return names

    def created(self) -> Iterator[tuple[str, Any]]:
        """The kind and the name of each thing that the step creates."""
        for field, reference in _references(self._kind):
            if isinstance(reference, Creates) and getattr(self, field) is not None:
                yield reference.kind, getattr(self, field)

    def take(self, model: Model) -> Effects:
        """`apply`, with the bookkeeping that all steps of the language share."""
        return self.apply(model)

    def simpler(self: AnyStep) -> Iterator[AnyStep]:
        """Variants for the shrinker to try."""
        for name, default in _defaults(self._kind).items():
            if getattr(self, name) != default:
                try:
                    yield replace(self, **{name: default})
                except ValueError:  # the other fields do not go with it
                    continue

    def to_data(self) -> dict[str, Any]:
        defaults = _defaults(self._kind)
        given = {name: value for name, value in vars(self).items() if value != defaults.get(name, MISSING)}
        return {"op": self.op, **dict(sorted(given.items(), key=lambda item: item[0] in defaults))}

    def __str__(self) -> str:
        given = [f"{name} {value}" for name, value in self.to_data().items() if name != "op"]
        return f"{self.op} {', '.join(given)}".rstrip()

    @property
    def _kind(self) -> Any:
        return type(self)  # which mypy does not take for hashable

    @classmethod
    def parse(cls: type[AnyStep], steps: Iterable[Mapping[str, Any]]) -> list[AnyStep]:
        """The steps of a call."""
        return [cls.kinds[step["op"]](**{key: step[key] for key in step if key != "op"}) for step in steps]


def to_data(steps: Iterable[Step[Any, Any]]) -> list[dict[str, Any]]:
    """Steps as a call holds them."""
    return [step.to_data() for step in steps]


def runnable(steps: Iterable[AnyStep], model: Any) -> list[AnyStep]:
    """Leaves out each step that cannot run or is not allowed, and so all that depend on it."""
    kept = []
    for step in steps:
        if step.can_run(model) and not step.objection(model):
            step.take(model)
            kept.append(step)
    return kept


def field_types(kind: type[Any]) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in fields(kind)}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind) if field.default is not MISSING}


@functools.cache
def _references(kind: Any) -> list[tuple[str, Uses | Creates]]:
    return [
        (name, note)
        for name, hint in field_types(kind).items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Uses | Creates)
    ]
