"""Steps that act on a whole process."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_cases.ipc.steps.base import IpcStep, ProcessNumber
from gpucts_reference.ipc.model import Effects, Model


@dataclass(frozen=True, kw_only=True)
class Collect(IpcStep):
    """Calls ipc_collect and then empty_cache, which must free all that nobody uses."""

    process: ProcessNumber
    by_oom: bool = False
    """A request runs out of memory under a memory limit instead, which must make torch do both by itself."""

    def apply(self, model: Model) -> Effects:
        model.join(self.process)
        return Effects(collected_in=frozenset([self.process]))

    def code(self, model: Model) -> Iterator[str]:
        if not self.by_oom:
            return self.call(self.process, ["torch.cuda.ipc_collect(); torch.cuda.empty_cache()"])
        lines = [
            "torch.cuda.set_per_process_memory_fraction(1e-9)",  # so that no request reaches the driver
            "with contextlib.suppress(torch.cuda.OutOfMemoryError):",
            '    torch.empty(2**40, dtype=torch.uint8, device="cuda")',
            "torch.cuda.set_per_process_memory_fraction(1.0)",
        ]
        return self.call(self.process, lines)


@dataclass(frozen=True, kw_only=True)
class Fork(IpcStep):
    """A process forks a child that uses none of its tensors and exits, as a data loader's worker may."""

    repeatable = False

    process: ProcessNumber

    def apply(self, model: Model) -> Effects:
        model.join(self.process)
        return Effects(exit_status_from=self.process)

    def code(self, model: Model) -> Iterator[str]:
        return self.call(self.process, ["return fork_and_wait()"], result="status")


@dataclass(frozen=True, kw_only=True)
class _Ending(IpcStep):
    """A later step with the same process number gets a new process."""

    repeatable = False

    process: ProcessNumber

    def apply(self, model: Model) -> Effects:
        if self.process not in model.running:
            return Effects()
        model.end(self.process)
        return Effects(ended=self.process)


@dataclass(frozen=True, kw_only=True)
class Kill(_Ending):
    """Ends a process by SIGKILL."""

    def code(self, model: Model) -> Iterator[str]:
        if self.process in model.running:
            yield f"p{self.process}.kill()"


@dataclass(frozen=True, kw_only=True)
class Exit(_Ending):
    """A process ends as a script does, with its tensors alive."""

    def apply(self, model: Model) -> Effects:
        ended = super().apply(model).ended
        return Effects(ended=ended, exit_status_from=ended)

    def code(self, model: Model) -> Iterator[str]:
        if self.process in model.running:
            yield f"status = p{self.process}.exit()"

    def needs(self) -> Iterator[str]:
        yield "orderly exits"
