"""Runs a program once while observing each step, and then round after round."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpucts.host import Call, Host
from gpucts_cases.kits.steps.journal import Part
from gpucts_cases.kits.steps.lines import indented
from gpucts_cases.kits.worker.remote import Died
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.base import AtAddress
from gpucts_cases.vmm.steps.contents import Transfer
from gpucts_cases.vmm.steps.handles import Churn
from gpucts_cases.vmm.steps.ranges import Reserve, Unmap
from gpucts_cases.vmm.steps.sharing import Exit
from gpucts_cases.vmm.worker.executor import CALL_ERRORS, VmmExecutor
from gpucts_cases.vmm.worker.readings import error_text
from gpucts_cases.vmm.worker.watchlist import Watchlist
from gpucts_reference.vmm.contract import Kind
from gpucts_reference.vmm.observation import ErrorInRound, ProgramObservation, State, StepObservation

ATTEMPT = ("attempt",)
"""The guard with which a script takes an invalid step."""
_LONG_RANGE = 32
"""In chunks. After a step on a longer range, everything is inspected."""


class RoundFailed(Exception):
    """A valid call failed in a round, so the program cannot be repeated any further."""


class SequenceExecutor(VmmExecutor):
    """The driver's errors become observations. A call with "gauges" is repeated without its contents."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.seen = ProgramObservation(self._variables["chunk"])
        self._watchlist = Watchlist()
        self._had_error = False
        self._in_leak_rounds: dict[int, VmmStep] = {}

    def start(self) -> None:
        super().start()
        self._had_error = False
        if self.part is Part.DOUBLED_ROUND:
            self._resize_chunks(2)
        if self.observing and "concurrent_threads" in self.call:
            self.run(self._lines_of_concurrent_threads())

    def take(self, step: VmmStep) -> None:
        self.start_process_for(step)  # an error in that is not the step's
        if self.observing:
            self.seen.steps.append(self._take_observed(step))
        elif step.invalid:
            self._repeat_invalid(step)
        elif not self._lacks_access(step):
            if "gauges" in self.call:
                if self.number not in self._in_leak_rounds:
                    self._in_leak_rounds[self.number] = step.in_leak_rounds()
                step = self._in_leak_rounds[self.number]
            if error := self._take_valid(step):
                self._note_error_in_round(error)

    def clean_up(self) -> None:
        try:
            if self.observing and "concurrent_threads" in self.call:
                self.run(["others.stop()"])
            super().clean_up()
        except CALL_ERRORS as error:
            self.stopped = True
            if self.observing:
                self.seen.cleanup_error = error_text(error)
            else:
                self._note_error_in_round(error_text(error))
            return
        if self.part is Part.DOUBLED_ROUND:
            self._resize_chunks(1)
        if self._kills_second and self.call.keys() & {"gauges", "reuse"}:  # so that all rounds start alike
            self.run_step(Exit())

    def close(self) -> None:
        if others := self._variables.get("others"):
            with suppress(*CALL_ERRORS):  # it was reported, or comes after the program's own failure
                others.stop()
        super().close()

    def run_doubled_round(self) -> None:
        self.play_round(Part.DOUBLED_ROUND)

    def read_counters(self) -> Mapping[str, int]:
        levels = super().read_counters()
        return {name: levels[name] for name in self.call.get("gauges", levels)}

    def _take_observed(self, step: VmmStep) -> StepObservation:
        if step.invalid:
            # A leak check takes its invalid steps only in the rounds.
            skipped = self._had_error or "gauges" in self.call
            return StepObservation(skipped=True) if skipped else self._observe_invalid(step)
        if self._lacks_access(step):
            return StepObservation(skipped=True)
        if isinstance(step, AtAddress):
            self._watchlist.add(step, self.model)
        if isinstance(step, Exit) and self._can_keep_second_after_invalid_step():
            self.keep_second()
        seen = StepObservation(error=self._take_valid(step))
        if not seen.error and (result := step.result()):
            seen.result = self.observe_in(step.process, result)
        if isinstance(step, Churn) and seen.result:
            self.host.retire()  # it has left a chunk behind, so a leak check would only waste time
        if not self.stopped:
            is_last = self.number == len(self.steps) or self.steps[self.number].invalid
            seen.state = self._state(in_full=is_last or getattr(step, "chunks", 0) > _LONG_RANGE)
        return seen

    def _take_valid(self, step: VmmStep) -> str | None:
        """Returns the driver's error, if there is one."""
        try:
            self.run_step(step)
        except CALL_ERRORS as error:
            self._had_error, self.stopped = True, not step.may_go_on_after_error
            # A script goes on after the errors that the observed pass has shown, and raises any other.
            shown = self.seen.steps[self.number - 1 : self.number]
            if not self.stopped and (self.observing or any(each.error for each in shown)):
                self.accept_error()
            # A reservation takes no memory, so a full GPU cannot be the cause.
            return str(error) if isinstance(step, Reserve) else error_text(error)
        step.apply(self.model)
        return None

    def _lacks_access(self, step: VmmStep) -> bool:
        """After a failed SetAccess, a later read or write could fault the GPU."""
        violation = step.violation(self.model) if self._had_error else None
        return violation is not None and violation.kind is Kind.FORBIDDEN

    def _observe_invalid(self, step: VmmStep) -> StepObservation:
        seen = StepObservation()
        if isinstance(step, AtAddress):
            self._watchlist.add(step, self.model)
        try:
            try:
                self.run_step(step, ATTEMPT)
            except CALL_ERRORS as error:  # also an OOM, which is what HIP says to a size that it dislikes
                seen.error = str(error)
            if not seen.error and (result := step.result()):
                seen.result = self.observe_in(step.process, result)
            if not seen.error and isinstance(step, Unmap):
                step.apply(self.model)
            # The state is of no interest after a fault, and unsafe to read after most misuse that succeeded.
            if isinstance(step, Unmap) or bool(seen.error) != isinstance(step, Transfer):
                seen.state = self._state(in_full=False)
        except Died:
            seen.died = True
        return seen

    def _can_keep_second_after_invalid_step(self) -> bool:
        """A call that merely returned an error has done no harm, but a kernel's fault ends the context."""
        if self.number < 2 or not (step := self.steps[self.number - 2]).invalid:
            return False
        return bool(self.seen.steps[-1].error) and "kernels" not in step.needs()

    def _repeat_invalid(self, step: VmmStep) -> None:
        # Half of a doubled chunk is aligned, so a doubled round would make some misuse valid.
        if self.part is Part.ROUND and self.number not in self.call.get("steps left out", ()):
            try:
                self.run_step(step, ATTEMPT)
            except CALL_ERRORS as error:
                error_text(error)
            else:
                step.apply(self.model)

    def _note_error_in_round(self, error: str) -> None:
        self.seen.errors_in_rounds.setdefault(self.number, ErrorInRound(self._rounds, error))
        if self.stopped and not self._journal.get("until"):
            raise RoundFailed(error)

    def _state(self, in_full: bool) -> State:
        state: State = {}
        for process, wanted in enumerate(self._watchlist.next_inspection(self.model, in_full)):
            if wanted:
                state |= self.observe_in(
                    process, f"inspect_chunks(driver, gpus, chunk, reservations, {wanted!r})"
                )
        return state

    def _resize_chunks(self, times: int) -> None:
        for process in self.processes:
            self.run_in(process, [self.chunk_line(times)])

    def _lines_of_concurrent_threads(self) -> Iterator[str]:
        yield "def same_steps():  # on other memory, to which they write zeros"
        yield "    reservations, handles, fds, last = {}, {}, {}, SimpleNamespace()"
        if self.host.backend != "cpu":
            yield "    driver.make_current()"
        yield from indented(self.lines_of_a_pass(step.in_leak_rounds() for step in self.steps))
        yield f"others = ConcurrentThreads({self.call['concurrent_threads']}, same_steps)"
