"""What the checkers read: the model, the latest step's effects and observation, and what came before."""

from typing import TypeVar

from gpucts_reference.allocator.spans import Span
from gpucts_reference.ipc.model import Effects, Memory, Model
from gpucts_reference.ipc.observation import ProcessState, StepObservation

T = TypeVar("T")


def required(value: T | None) -> T:
    """Keeps a check from passing because its reading is absent."""
    if value is None:
        raise ValueError("the worker has left out a reading that this step needs")
    return value


class History:
    effects: Effects
    seen: StepObservation

    def __init__(self, model: Model, expandable: bool) -> None:
        self.model, self.expandable = model, expandable
        self.addresses: dict[Memory, int] = {}
        """In the owner."""
        self.handles: dict[Memory, list[tuple[int, str]]] = {}
        """Each export's step number and handle."""
        self.import_addresses: dict[int, int] = {}
        """By the name of a received tensor: the address of its storage in the reader."""

    def advance(self, effects: Effects, seen: StepObservation) -> None:
        """The step must have been taken on the model."""
        self.effects, self.seen, views = effects, seen, self.model.views
        if effects.allocated is not None:
            self.addresses[views[effects.allocated].memory] = required(seen.address)
        if effects.exported is not None:
            export = self.model.number, required(seen.handle)
            self.handles.setdefault(views[effects.exported].memory, []).append(export)
        if effects.received is not None:
            self.import_addresses[effects.received] = required(seen.imported).storage_address

    def states(self) -> list[tuple[int, ProcessState]]:
        """Of each running process, after the latest step."""
        observed = sorted(self.model.running) if self.effects.can_be_observed else []
        return [(process, self.seen.processes[process]) for process in observed]

    def span(self, memory: Memory) -> Span:
        return self.addresses[memory], self.addresses[memory] + memory.size

    def others_beside(self, name: int) -> list[int]:
        """The other views of the same memory in the same process. For a message, the other messages."""
        view = self.model.views[name]
        same_memory = self.model.views_of(view.memory)
        return [
            other for other in same_memory if other != name and same_memory[other].process == view.process
        ]
