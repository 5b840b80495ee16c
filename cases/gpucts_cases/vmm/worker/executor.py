"""Runs a program's lines in the right process and thread, and keeps the model in step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpucts.host import Call, Host
from gpucts_cases.driver import DriverError
from gpucts_cases.kits.steps.executor import Executor
from gpucts_cases.kits.steps.lines import for_the_checks, in_process, on_thread
from gpucts_cases.kits.worker.remote import Died
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.contents import Transfer
from gpucts_cases.vmm.steps.handles import Release, Retain
from gpucts_cases.vmm.steps.ranges import AddressFree, Unmap
from gpucts_cases.vmm.steps.sharing import Close, Exit
from gpucts_cases.vmm.worker import helpers
from gpucts_cases.vmm.worker.spare import has_room_for_spare, keep_spare, take_spare
from gpucts_reference.vmm.model import Model

CALL_ERRORS = (DriverError, OSError)


def cleanup_steps(model: Model, process: int) -> list[VmmStep]:
    """Returns the steps that give back all that a process holds."""
    own: Any = {"process": process}
    steps: list[VmmStep] = []
    for name, reservation in model.reservations.items():
        if reservation.process == process:
            steps += [Unmap(reservation=name, at=m.at, chunks=m.chunks, **own) for m in reservation.mappings]
            steps.append(AddressFree(reservation=name, chunks=reservation.chunks, **own))
    steps += [Release(handle=name, **own) for name, each in model.handles.items() if each.process == process]
    steps += [Close(fd=name, **own) for name, each in model.fds.items() if each.process == process]
    return steps


class VmmExecutor(Executor[VmmStep]):
    """It checks nothing between steps, and lets the driver's errors through."""

    helpers = helpers.__name__

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(VmmStep.parse(call["steps"]), call, host)
        needs = dict.fromkeys(feature for step in self.steps for feature in step.needs())
        host.need(*needs)
        self.model, self.has_second = Model(), False
        self._uses_peer = "peer access" in needs
        self._has_invalid_steps = any(step.invalid for step in self.steps)
        self._kills_second = any(isinstance(step, Exit) for step in self.steps)
        self._fences = host.backend == "rocm" and not call.keys() & {"reuse", "concurrent_threads"}
        self._variables: dict[str, Any] = self._interpreter.variables
        self.set_up(self._setup_lines(0))
        self._set_has_second(False)

    def start(self) -> None:
        self.model = Model()

    def take(self, step: VmmStep) -> None:
        self.run_step(step)
        step.apply(self.model)

    def clean_up(self) -> None:
        for process in self.processes:
            for step in cleanup_steps(self.model, process):
                self.run_step(step)
                step.apply(self.model)

    def close(self) -> None:
        """It is left out of the journal, since a script's threads and second process end with it."""
        if self.has_second:
            self._variables["second"].kill()
            self._set_has_second(False)
        self._variables["threads"].close()

    @property
    def processes(self) -> range:
        """Those that are running."""
        return range(2 if self.has_second else 1)

    def start_process_for(self, step: VmmStep) -> None:
        needs_second = (step.process or step.controls_second_process) and not isinstance(step, Exit)
        if needs_second and not self.has_second:
            self._start_second()

    def run_step(self, step: VmmStep, guards: Sequence[str] = ()) -> None:
        """Runs the step's lines, and leaves the model as it is."""
        if isinstance(step, Exit):
            if self.has_second:
                self.run(step.code(self.model))
                self._set_has_second(False)
            return
        self.start_process_for(step)
        if isinstance(step, Retain) and step.handle is None:
            self.host.retire()  # that reference is never released
        lines = self.lines_of(step, self.model)
        if step.controls_second_process:
            self.run(lines, guards)
        elif lines:
            self.run_in(step.process, on_thread(step.thread, lines), guards)

    def run_in(self, process: int, lines: Iterable[str], guards: Sequence[str] = ()) -> None:
        self.run(in_process("second", lines) if process else lines, guards)

    def observe_in(self, process: int, expression: str) -> Any:
        return self.observe(f"second.evaluate({expression!r})" if process else expression)

    def lines_of(self, step: VmmStep, model: Model) -> list[str]:
        """Returns the step's code, as the program's options and the device change it."""
        if isinstance(step, AddressFree):
            if self.call.get("keeps_reservations"):
                return []
            if self._fences:
                return [*step.code(model), f"fence.occupy({step.arguments})"]
        return [*step.code(model)]

    def lines_of_a_pass(self, steps: Iterable[VmmStep]) -> Iterator[str]:
        """Yields the lines of these steps and their cleanup, all for one thread of the first process."""
        model = Model()
        for step in steps:
            yield from self.lines_of(step, model)
            step.apply(model)
        for step in cleanup_steps(model, 0):
            yield from self.lines_of(step, model)

    def chunk_line(self, times: int = 1) -> str:
        size = "granularity"
        if (least := self.call["least_chunk"]) > 1:
            size = f"-(-{least} // granularity) * granularity"
        return f"chunk = {size}" if times == 1 else f"chunk = {times} * {size}"

    def keep_second(self) -> None:
        """Leaves the second process to the next program, if it frees everything and its context works."""
        if not self.has_second or not has_room_for_spare() or "imported-handle-leaks" in self.host.known:
            return
        if self._journal:  # a script has no next program
            return
        with suppress(Died, *CALL_ERRORS):
            for step in cleanup_steps(self.model, 1):
                self.run_step(step)
                step.apply(self.model)
            self.run_in(1, ["threads.close()", "driver.memory_info()"])
            keep_spare(self._variables["second"], self._has_invalid_steps)
            self._set_has_second(False)

    def _start_second(self) -> None:
        lines = [*in_process("second", self._setup_lines(1))]
        if not self._journal and (spare := take_spare(self._has_invalid_steps)):
            self._variables["second"] = spare
        else:
            lines.insert(0, "second = Remote(host, Interpreter, __name__)")
        try:
            if self._kills_second:  # then each round must start one
                self.run(lines)
            else:
                self.set_up(lines)
        finally:
            self._set_has_second("second" in self._variables)

    def _set_has_second(self, has_second: bool) -> None:
        self.has_second = has_second
        arguments = "driver, fence.size" if self._fences else "driver"
        self.counters = f"resources_in_use({arguments})"
        if has_second:
            self.counters = f"resources_in_use({arguments}, others=second.evaluate({self.counters!r}))"

    def _setup_lines(self, process: int) -> Iterator[str]:
        host, on_cpu = self.host, self.host.backend == "cpu"
        if "first_fd" in self.call:
            yield f"use_up_descriptors({self.call['first_fd']}, {len(self.steps)})"
        yield "driver = open_stand_in()" if on_cpu else f"driver = {self._opening(host.index)}"
        yield "granularity = driver.granularity()"
        yield self.chunk_line()
        yield "reservations, handles, fds = {}, {}, {}"
        gpus = [host.index]
        if self._uses_peer:
            gpus.append(int(host.findings["peer_card"]))
            yield f"peer_gpu = {gpus[1]}"
        yield from self._lines_for_transfers(process, gpus[-1])
        yield for_the_checks(f"gpus = {gpus}")
        yield for_the_checks("last = SimpleNamespace()")
        yield for_the_checks(f"by_pointer = {host.findings.get('fd_convention') == 'pointer'}")
        yield for_the_checks("threads = Threads()" if on_cpu else "threads = Threads(driver.make_current)")
        yield for_the_checks("fence = Fence()")
        if not process:
            yield for_the_checks("attempt = Attempt()")

    def _lines_for_transfers(self, process: int, peer_gpu: int) -> Iterator[str]:
        own = (step for step in self.steps if isinstance(step, Transfer) and step.process == process)
        used = {(step.by, step.peer) for step in own}
        if any(peer for _, peer in used):
            yield f"peer_driver = {self._opening(peer_gpu)}"
            yield "driver.make_current()"
        image = "COPY_KERNEL_PTX"
        if self.host.backend == "rocm":
            image = f"compile_copy_kernel(host.library, {self.host.findings.get('kernel_target')!r})"
        if ("kernel", False) in used:
            yield f"kernel = open_kernel(driver, {image})"
        if ("kernel", True) in used:
            yield f"peer_kernel = open_kernel(peer_driver, {image})"

    def _opening(self, gpu: int) -> str:
        return f"open_driver({self.host.backend!r}, host.library, {gpu})"
