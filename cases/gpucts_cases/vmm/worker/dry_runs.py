"""An executor that only writes a program's lines to its journal, for the script that `gpucts known` shows."""

from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.worker.executor import VmmExecutor


class DryProgram(VmmExecutor):
    def take(self, step: VmmStep) -> None:
        if step.invalid:
            self.run_step(step, ["unittest.TestCase().assertRaises(DriverError)"])
        else:
            super().take(step)

    def _start_second(self) -> None:
        self._variables["second"] = None
        super()._start_second()
