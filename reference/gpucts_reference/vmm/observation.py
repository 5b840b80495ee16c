"""What a worker sees when it runs a program of virtual memory calls."""

from dataclasses import dataclass, field
from typing import TypedDict, TypeVar

T = TypeVar("T")

FEW_MAPPINGS = 16
"""In a reservation with no more than this, both ends of every mapping are inspected after every step."""

Contents = int | str
"""The number of a pattern, or else a description of the bytes."""


@dataclass(frozen=True)
class ChunkState:
    """What the driver says about one chunk of a reservation."""

    mapped: bool
    access: tuple[str, ...] = ()
    """For the GPU under test and, if the program uses one, for its peer."""
    head: Contents | None = None
    """Its first bytes, if it can be read."""
    tail: Contents | None = None
    error: str | None = None
    """The error of a query or a copy."""


State = dict[str, dict[int, ChunkState]]
"""By reservation and chunk."""


@dataclass
class StepObservation:
    error: str | None = None
    """The driver's error, if the step's call failed."""
    result: object = None
    state: State | None = None
    """It is not read after an error that ends the program, or where reading could fault the GPU."""
    skipped: bool = False
    died: bool = False
    """The second process died in an invalid step, or while the state was read after it."""

    def result_as(self, kind: type[T]) -> T:
        if not isinstance(self.result, kind):
            raise TypeError(f"the worker gave {self.result!r} as a result, not a {kind.__name__}")
        return self.result


@dataclass
class ErrorInRound:
    round: int
    error: str


@dataclass
class ProgramObservation:
    chunk: int
    """In bytes."""
    steps: list[StepObservation] = field(default_factory=list)
    """The list ends early if an error stopped the program."""
    cleanup_error: str | None = None
    errors_in_rounds: dict[int, ErrorInRound] = field(default_factory=dict)
    """By the number of a step, its first error while the program was repeated. The cleanup counts as one."""


class FdConvention(TypedDict):
    """How the driver's import takes an fd."""

    convention: str
    """pointer, value or none."""
    attempts: dict[str, str]
    """The outcome of each convention that was tried."""
    backend: str
    version: tuple[int, int] | None
