"""What a call asks of the process that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpucts.host import Call, Host, Observation

Run = Callable[[Call, Host], Observation] | str
"""A module-level function, or "module:function" to keep that module's import of torch out of this process."""


@dataclass(frozen=True)
class WorkerSpec:
    """The process that a call needs."""

    environment: Mapping[str, str | None] = field(default_factory=dict)
    """Variables to set or, with None, to remove. The rest is inherited."""
    fresh: bool = False
    """A new process for this call alone."""
    exclusive: bool = False
    """No other call of ours runs on the card meanwhile, and the process ends with the call."""
    patience: float = 1
    """A multiple of --call-timeout, for a call that is long by design."""
    memory: int = 0
    """The most bytes that the call's own buffers take on the card, where that is more than a few hundred MiB.

    A call that runs out of memory on a card with this much free fails. With less, the host is to blame.
    Above 4 GiB it gets a new process, and the card to itself unless eight times as much is free.
    """
    before_import: bool = False
    """torch reads the environment as it loads, so these workers cost an import of their own."""
    common: bool = False
    """The process is dear to start, so it serves every subsystem, and is the last idle one to go."""
    shares_at_first: bool = False
    """An exclusive call runs beside the others until `host.take_card()`, and may be begun twice."""
    uses_peer: bool = False
    """The call also uses the card `host.peer`, which is then locked like its own."""

    @property
    def is_large(self) -> bool:
        return self.memory > 2**32


def locate(run: Run) -> tuple[str, str]:
    module, _, name = run.partition(":") if isinstance(run, str) else (run.__module__, "", run.__name__)
    return module, name


class WorkerFailure(Exception):
    """A call gave no observation: `kind` is "exception", "crash" or "hang"."""

    def __init__(self, kind: str, message: str, output: str) -> None:
        super().__init__(message)
        self.kind, self.output = kind, output

    def __reduce__(self) -> tuple[object, ...]:
        return WorkerFailure, (self.kind, str(self), self.output)
