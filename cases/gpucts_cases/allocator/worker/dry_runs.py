"""Executors that only write a program's lines to its journal, for the script that `gpucts known` shows."""

from typing import Any

from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.graphs import Capture
from gpucts_cases.allocator.worker.experiments import ExperimentExecutor
from gpucts_cases.allocator.worker.rounds import ReleaseExecutor
from gpucts_cases.allocator.worker.sequence import SequenceExecutor
from gpucts_cases.allocator.worker.transfers import TransferExecutor
from gpucts_reference.allocator.model import Effects
from gpucts_reference.allocator.observation import Ending

_PRINT_MEMORY = (
    "print({when!r}, torch.cuda.memory_allocated(), 'bytes allocated,', "
    "torch.cuda.memory_reserved(), 'reserved on GPU', torch.cuda.current_device(), flush=True)"
)


class DrySequence(SequenceExecutor):
    """It takes every step to succeed, unless the step asks for a failure or cannot fit in the limit."""

    def observe(self, expression: str) -> Any:
        return int(expression.startswith("len("))  # so that the cleanup clears every table

    def _run_step(self, step: AllocatorStep) -> Ending:
        super()._run_step(step)
        if isinstance(step, Capture) and step.failure:
            return Ending("capture failed")
        if self.model.limit is not None and (step.bytes_requested or 0) > self.model.limit:
            return Ending("out of memory")
        return Ending()

    def _look(
        self, ending: Ending, effects: Effects, waited: bool = False, touched: int | None = None
    ) -> None:
        if effects.ends_program:
            self.run([_PRINT_MEMORY.format(when="at the end:")])
        elif self.number and waited and (effects.empties_cache or self.number == len(self.steps)):
            self.run([_PRINT_MEMORY.format(when=f"after step {self.number}:")])

    def _note_addresses(self, effects: Effects) -> None:
        pass

    def _note_lost_graphs(self) -> None:
        pass


class DryRelease(ReleaseExecutor):
    def observe(self, expression: str) -> Any:
        return ()


class DryTransfers(TransferExecutor):
    def clean_up(self) -> None:
        super().clean_up()
        self.run(["print(readings)"])


class DryExperiments(ExperimentExecutor):
    def observe(self, expression: str) -> Any:
        return {"bytes left reserved": 0}

    def take(self, step: Experiment) -> None:
        super().take(step)
        self.run(["print(found)"])
