"""An executor that only writes a program's lines to its journal, for the script that `gpucts known` shows."""

from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.worker.executor import IpcExecutor


class DryProgram(IpcExecutor):
    def take(self, step: IpcStep) -> None:
        self.run_step(step)

    def _kill(self, process: int) -> None:
        self._remote.remove(process)
