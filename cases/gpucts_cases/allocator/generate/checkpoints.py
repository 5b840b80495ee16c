"""Trees of checkpoints: a pool goes back to any earlier state, and on from there in another way."""

from typing import Any

from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free
from gpucts_cases.allocator.steps.checkpoints import Checkpoint, Restore
from gpucts_cases.kits.segments import any_size
from gpucts_cases.kits.steps.planner import Moves, StepPlanner
from gpucts_reference.allocator import MIB
from gpucts_reference.allocator.model import Model


class Branches(StepPlanner[AllocatorStep]):
    def __init__(self, seed: int, settings: dict[str, Any]) -> None:
        super().__init__(seed, settings)
        self.model, self.largest = Model(), self.pick([MIB, 12 * MIB, 45 * MIB])
        self.allocate()

    def moves(self) -> Moves:
        live, saved = self.model.blocks, self.model.checkpoints
        moves: Moves = [self.allocate] * 6 if len(live) < 8 else []
        if live:
            moves += [lambda: self.take(Free(block=self.pick(live)))] * 3
        moves += [lambda: self.take(Checkpoint(checkpoint=len(saved)))] * 3
        if saved:
            moves += [lambda: self.take(Restore(checkpoint=self.pick(saved)))] * 2
        return [*moves, lambda: self.take(EmptyCache())]

    def allocate(self) -> None:
        size = any_size(self.random, self.largest)
        self.take(Allocate(block=len(self.steps), size=size, pool=0, unwritten=True))

    def take(self, step: AllocatorStep) -> None:
        self.steps.append(step)
        step.take(self.model)
