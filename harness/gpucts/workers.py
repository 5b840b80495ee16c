"""How a call describes the worker process that it needs, and how that process can fail."""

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
    """Run the call in a new process, and end the process afterwards."""
    exclusive: bool = False
    """No other gpucts call runs on the GPU meanwhile, and the process ends with the call."""
    patience: float = 1
    """A multiple of --call-timeout, for a call that is long by design."""
    memory: int = 0
    """The peak GPU memory of the call's own buffers in bytes, if that is more than a few hundred MiB.

    Running out of memory is a failure if this much was free. If less was free, the call counts as not run.
    Above 4 GiB the call gets a new process, and the GPU to itself unless eight times as much is free.
    """
    before_import: bool = False
    """Set `environment` before torch is imported. This costs another import of torch."""
    common: bool = False
    """The process is slow to start, so all subsystems share it, and it is kept for as long as possible."""
    shares_at_first: bool = False
    """An exclusive call shares the GPU until it calls `host.take_card()`. It may be restarted once."""
    uses_peer: bool = False
    """The call also uses the GPU `host.peer`, which is then locked in the same way."""

    @property
    def is_large(self) -> bool:
        return self.memory > 2**32


def locate(run: Callable[..., object] | str) -> tuple[str, str]:
    """Returns the names of the function's module and of the function."""
    module, _, name = run.partition(":") if isinstance(run, str) else (run.__module__, "", run.__name__)
    return module, name


class WorkerFailure(Exception):
    """A call gave no observation: `kind` is "exception", "crash" or "hang"."""

    KINDS = ("exception", "crash", "hang")

    def __init__(self, kind: str, message: str, output: str) -> None:
        super().__init__(message)
        self.kind, self.output = kind, output

    def __reduce__(self) -> tuple[object, ...]:
        return WorkerFailure, (self.kind, str(self), self.output)
