"""Runs programs of steps in processes that take turns. Every program gets new processes."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpucts.host import Call, Host
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.steps.base import wait_in
from gpucts_cases.ipc.steps.cleanup import cleanup_steps
from gpucts_cases.ipc.worker import helpers
from gpucts_cases.kits.steps.executor import Executor
from gpucts_cases.kits.steps.journal import Part
from gpucts_cases.kits.steps.lines import for_the_checks, indented
from gpucts_cases.kits.worker.options import mode_of
from gpucts_cases.kits.worker.remote import Died
from gpucts_reference.ipc.model import Effects, Model, Options


class IpcExecutor(Executor[IpcStep]):
    """Process 0 is this process, unless a step ends it. Nothing is observed between the steps."""

    helpers = helpers.__name__
    writes_contents = True

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(IpcStep.parse(call["steps"]), call, host)
        chosen = {field.name: call.get(field.name, False) for field in fields(Options)}
        self.options = Options(**chosen | {"sends_empty_tensors": "empty tensors" not in host.cannot})
        host.need(mode_of(call["settings"]), *call["settings"])
        host.need(*(feature for step in self.steps for feature in step.needs()))
        if self.options.other_card:
            host.need("second card")
        self.model = Model(self.options)
        self._last_use, ended = self._look_ahead()
        self.processes = sorted(self._last_use)
        self._remote: set[int] = set()
        self._shared_files: list[str] = []
        self._writer: int | None = None
        """The process whose write may still be queued."""
        self.counters = self.counters_of({f"process {number}": number for number in self.processes})
        self.set_up(["setup = '''", *indented(self._process_setup()), "'''"])
        self.set_up(map(for_the_checks, ["messages = {}", "handles = {}", "importing = False"]))
        # The others start first, so that all contexts are created at the same time.
        for process in sorted({*self.processes} - {0} | ended & {0}):
            self._start(process, self.set_up)
        if 0 not in ended:
            try:
                self.set_up(["p0 = Process(__name__, setup, host)"])
            except BaseException:
                self.close()
                raise

    def start(self) -> None:
        self.model = Model(self.options)

    def take(self, step: IpcStep) -> None:
        self.run_step(step.doubled() if self.part is Part.DOUBLED_ROUND else step)

    def run_doubled_round(self) -> None:
        self.play_round(Part.DOUBLED_ROUND)

    def run_step(self, step: IpcStep) -> Effects:
        lines = [*step.code(self.model)]
        effects = step.take(self.model)
        if effects.allocated is None:  # an allocation must be safe even while a dropped tensor is written
            self._finish_write()
        if effects.ended is not None:
            self._shared_files += _shared_files_of(self.recorded(f"p{effects.ended}.pid"))
        try:
            self.run(lines)
        except RuntimeError as error:
            if self.recorded("importing") and not isinstance(error, Died):
                self._mark_as_from_import(error)
            raise
        self._finish_write()
        self._writer = effects.write_queued_in
        if effects.ended is not None:
            self._kill(effects.ended)
            if self._last_use[effects.ended] > self.number:
                self._start(effects.ended, self.run)
        return effects

    def clean_up(self) -> None:
        self.model.checks_mappings = False
        for step in cleanup_steps(self.model):
            self.run_step(step)

    def close(self) -> None:
        for process in [*self._remote]:
            self._shared_files += _shared_files_of(self.recorded(f"p{process}.pid"))
            self._kill(process)
        for path in self._shared_files + _shared_files_of(os.getpid()):
            Path(path).unlink(missing_ok=True)

    def recorded(self, expression: str) -> Any:
        """Fetches what earlier lines have stored. It touches nothing under test, so no script shows it."""
        return self._interpreter.evaluate(expression)

    @staticmethod
    def counters_of(processes: dict[str, int], whole_gpu: bool = True) -> str:
        """The expression that reads the counters of these processes, which go by the given names."""
        parts = [
            f"p{number}.evaluate('resources_held(\" of {name}\")')" for name, number in processes.items()
        ]
        return " | ".join([*parts, "gpu_counter()"] if whole_gpu else parts)

    def _look_ahead(self) -> tuple[dict[int, int], set[int]]:
        """For each process, the number of the last step in which it takes part. And those that get ended."""
        model, last_use, ended = Model(), {0: 0}, set()
        for steps in self.steps, cleanup_steps(model):
            for step in steps:
                if (process := step.take(model).ended) is not None:
                    ended.add(process)
                last_use |= dict.fromkeys(model.running, model.number)
        return last_use, ended

    def _process_setup(self) -> Iterator[str]:
        options, host = self.options, self.host
        yield f"torch.cuda.set_device({host.index})"
        yield for_the_checks(f"gpus = {[host.index, host.peer] if options.other_card else [host.index]}")
        if options.high_descriptors:
            yield "use_up_descriptors(first=1100, wanted=900)"
        yield for_the_checks("mapping = MappingWatch(host)")
        if options.side_streams:
            yield "torch.cuda.set_stream(torch.cuda.Stream())"
        if options.receiving_streams:
            yield "receiving_stream = torch.cuda.Stream()"
        if options.dropping_threads or options.messaging_threads or any(step.thread for step in self.steps):
            # A drop waits for the current stream, and a message is ordered on it.
            yield "threads = Threads(torch.cuda.set_stream, torch.cuda.current_stream())"
        if not self.writes_contents:
            yield "kernels = OneWordKernels()"
        elif "kernels" in host.cannot:
            yield f"kernels = Copies({host.library!r})"
        else:
            yield "kernels = Kernels()"
        yield for_the_checks("events = Events()")
        yield from (
            for_the_checks(f"{name} = {{}}") for name in ("tensors", "storages", "addresses", "imports")
        )

    def _start(self, process: int, run: Callable[[list[str]], None]) -> None:
        run([f"p{process} = Remote(host, Process, __name__, setup)"])
        self._remote.add(process)

    def _kill(self, process: int) -> None:
        """After an exit, this closes the connection."""
        self._remote.remove(process)
        self.recorded(f"p{process}").kill()

    def _finish_write(self) -> None:
        if self._writer is not None:
            self.run(wait_in(self._writer))
        self._writer = None

    def _mark_as_from_import(self, error: RuntimeError) -> None:
        """The known defects of imports and of fabric handles raise the same errors as other defects do."""
        first, newline, rest = str(error).partition("\n")
        where = "on import, with fabric handles" if "fabric_handles" in self.host.findings else "on import"
        error.args = (f"{first} ({where}){newline}{rest}",)


def _shared_files_of(pid: int) -> list[str]:
    """The drivers and torch keep shared events and refcounts in files, which a killed process leaves."""
    with suppress(OSError):  # it may have crashed
        maps = Path(f"/proc/{pid}/maps").read_text()
        mapped: list[str] = re.findall(r"/dev/shm/(?:cuda\.shm|torch_|hip_)\S+", maps)
        # Older HIP makes up a name with mkstemp, and leaves that file too.
        stubs = [f"/tmp/{name}" for name in re.findall(r"/dev/shm/hip_(event\w{6})\b", maps)]
        return mapped + stubs
    return []
