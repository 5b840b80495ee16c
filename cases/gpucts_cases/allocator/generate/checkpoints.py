"""Trees of checkpoints: a pool goes back to any earlier state, and on from there in another way."""

from typing import Any

from gpucts_cases.kits.segments import any_size
from gpucts_cases.kits.sequences import Moves, StepPlanner
from gpucts_reference.allocator import MIB
from gpucts_reference.allocator.checkpoints import history


class Branches(StepPlanner):
    def __init__(self, seed: int, settings: dict[str, Any]) -> None:
        super().__init__(seed, settings)
        self.largest = self.pick([MIB, 12 * MIB, 45 * MIB])
        self.allocate()

    def moves(self) -> Moves:
        *_, (_, live) = history(self.steps)
        saved = [step["checkpoint"] for step in self.steps if step["op"] == "checkpoint"]
        return [
            *[self.allocate] * 6 * (len(live) < 8),
            *[lambda: self.take("free", block=self.pick(live))] * 3 * bool(live),
            *[lambda: self.take("checkpoint", checkpoint=len(saved))] * 3,
            *[lambda: self.take("restore", checkpoint=self.pick(saved))] * 2 * bool(saved),
            lambda: self.take("empty_cache"),
        ]

    def allocate(self) -> None:
        self.take("allocate", block=len(self.steps), size=any_size(self.random, self.largest))

    def take(self, op: str, **fields: int) -> None:
        self.steps.append({"op": op, **fields})
