"""What all of vmm's steps share."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from gpucts_cases.kits.steps.step import Between, Creates, Step, Uses
from gpucts_reference.vmm.contract import Kind, Violation
from gpucts_reference.vmm.model import Effects, Model, Reservation

Count = Annotated[int, Between(0, 2**24)]
Chunks = Annotated[float, Between(0, 2**24)]
"""A fraction is an address inside a chunk, or a misuse."""
LiveReservation = Annotated[str, Uses("reservations")]
LiveHandle = Annotated[str, Uses("handles")]
NewHandle = Annotated[str, Creates("handles")]
LiveFd = Annotated[str, Uses("fds")]
NewFd = Annotated[str, Creates("fds")]

RESULT = "last.result"
"""Where a step's lines put a result that has no name. On a thread, a plain variable would be local."""


@dataclass(frozen=True)
class _NamesOfProcess:
    table: Mapping[str, Any]
    process: int

    def __contains__(self, name: Any) -> bool:
        return name in self.table and self.table[name].process == self.process


@dataclass(frozen=True, kw_only=True)
class VmmStep(Step[Model, Effects]):
    """Names in a stored step are outside text, so they go into its lines only by `repr`."""

    controls_second_process: ClassVar[bool] = False
    """Its lines talk to the second process, and so run in the first, on the main thread."""
    may_go_on_after_error: ClassVar[bool] = False
    """Its failure is still reported. But it must have changed nothing, so the program goes on."""

    process: Literal[0, 1] = 0
    invalid: bool = False
    """cuda.h does not allow the step here. The second process takes it on purpose, and may not survive."""

    def violation(self, model: Model) -> Violation | None:
        """What cuda.h says against the step. None means that it must succeed."""
        return None

    def result(self) -> str | None:
        """An expression for what the step's lines have produced, if the checkers need that."""
        return None

    def goals(self, model: Model) -> Iterable[str]:
        """The coverage goals that the step reaches. The model is as it was before the step."""
        return [self.op]

    def needs(self) -> Iterable[str]:
        """The features without which it cannot run."""
        return ()

    def in_leak_rounds(self) -> "VmmStep":
        """The step as it is repeated when nothing is read."""
        return self

    def objection(self, model: Model) -> str | None:
        violation = self.violation(model)
        if not self.invalid:
            return violation.reason if violation else None
        if violation is None or violation.kind is Kind.MEANINGLESS or self.process != 1:
            return "an invalid step must be one of the second process that cuda.h does not allow"
        return None

    def can_run(self, model: Model) -> bool:
        is_taken = any(name in getattr(model, kind) for kind, name in self.created())
        return not is_taken and super().can_run(model)

    def existing(self, model: Model, kind: str) -> Container[Any]:
        return _NamesOfProcess(getattr(model, kind), self.process)

    def take(self, model: Model) -> Effects:
        """Programs are planned as if every invalid step failed."""
        return Effects() if self.invalid else self.apply(model)

    def __str__(self) -> str:
        """Run records name unspecified behaviour by this form, so it must not change."""
        rest = self.to_data()
        words = [rest.pop("op")]
        if "at" in rest:
            at, chunks = rest.pop("at"), rest.pop("chunks", None)
            end = "" if chunks is None else f":{at + chunks:.12g}"
            words.append(f"{rest.pop('reservation')}[{at:.12g}{end}]")
        words += [rest.pop(key) for key in ("reservation", "handle", "fd", "access") if key in rest]
        words += [f"{key}={value}" for key, value in rest.items() if key != "process"]
        if self.process:
            words.append("(second process)")
        return " ".join(words)


@dataclass(frozen=True, kw_only=True)
class _AtAddress(VmmStep):
    reservation: LiveReservation
    at: Chunks

    @property
    def address(self) -> str:
        return address_in(self.reservation, self.at)

    @property
    def length(self) -> float:
        """In chunks: its field `chunks`, if it acts on a range."""
        return getattr(self, "chunks", 1)

    def reserved(self, model: Model) -> Reservation:
        return model.reservations[self.reservation]


AtAddress = _AtAddress
"""The base of steps that act on a place in a reservation. Under a public name it would be a step."""


def in_bytes(chunks: float) -> str:
    if chunks % 1:
        return f"int({chunks!r} * chunk)"
    return "chunk" if chunks == 1 else f"{int(chunks)} * chunk"


def address_in(reservation: str, at: float) -> str:
    start = f"reservations[{reservation!r}]"
    return f"{start} + {in_bytes(at)}" if at else start


def goals_met(conditions: Mapping[str, object]) -> Iterator[str]:
    return (goal for goal, met in conditions.items() if met)
