"""What the checkers know after a step."""

from dataclasses import dataclass, field

from gpucts_reference.vmm.model import Effects, Model
from gpucts_reference.vmm.observation import StepObservation


@dataclass
class History:
    chunk: int
    """In bytes."""
    model: Model = field(default_factory=Model)
    process: int = 0
    """The one that took the latest step."""
    effects: Effects = field(default_factory=Effects)
    seen: StepObservation = field(default_factory=StepObservation)
    addresses: dict[str, int] = field(default_factory=dict)
    """What the driver gave for each name, as in the next two tables."""
    handles: dict[str, int] = field(default_factory=dict)
    fds: dict[str, int] = field(default_factory=dict)

    def advance(self, process: int, effects: Effects, seen: StepObservation) -> None:
        """Makes a step the latest one. It must already have been applied to the model."""
        self.process, self.effects, self.seen = process, effects, seen
        if effects.new_reservation is not None:
            self.addresses[effects.new_reservation] = seen.result_as(int)
        if effects.new_handle is not None:
            self.handles[effects.new_handle] = seen.result_as(int)
        if effects.new_fd is not None:
            self.fds[effects.new_fd] = seen.result_as(int)
