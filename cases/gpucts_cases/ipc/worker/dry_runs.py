"""An executor that only writes a program's lines to its journal, for the script that `gpucts known` shows."""

from collections.abc import Iterator

from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.worker.executor import IpcExecutor


class DryProgram(IpcExecutor):
    """It adds the assertions that follow from the model alone."""

    def take(self, step: IpcStep) -> None:
        effects = self.run_step(step)
        if "rounds" in self.call:
            return
        if effects.waiter is not None:
            self.run(self._assert_contents(effects.waiter))
        for owner in sorted(effects.collected_in):
            in_use = {view.memory.step: view.memory for view in self.model.views.values() if view.is_readable}
            if size := sum(memory.size for memory in in_use.values() if memory.owner == owner):
                self.run(
                    [f"assert p{owner}.evaluate('torch.cuda.memory_allocated()') >= {size}, 'freed in use'"]
                )

    def _assert_contents(self, process: int) -> Iterator[str]:
        for name in self.model.readable_in(process):
            view = self.model.views[name]
            right = view.memory.word(view.indices[0])
            yield f"assert (got := p{process}.evaluate('tensors[{name}][0].item()')) == {right:#x}, hex(got)"

    def _kill(self, process: int) -> None:
        self._remote.remove(process)
