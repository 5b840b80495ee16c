"""What a worker does with a program of steps: one observed pass, and then perhaps a leak check."""

from contextlib import closing

from gpucts.host import Call, Host, Observation
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.worker.executor import IpcExecutor
from gpucts_cases.kits.worker.leaks import follow_up
from gpucts_cases.kits.worker.options import mode_of
from gpucts_reference.ipc.model import Effects
from gpucts_reference.ipc.observation import ProgramObservation, StepObservation

_KNOWN_LEAKS = {"classic": "classic-handle-pins-memory", "expandable": "imported-handle-leaks"}
"""With one of these, repeating a program would fill the GPU."""


class SequenceExecutor(IpcExecutor):
    """In the first pass, every process reads its tensors after each step. Rounds write next to nothing."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self._seen: list[StepObservation] = []
        self._writes_tokens = False

    def observe_program(self) -> ProgramObservation:
        self.play()
        return ProgramObservation(self._seen, self._observe(Effects()), self.options.sends_empty_tensors)

    def start(self) -> None:
        super().start()
        self.model.checks_mappings = self.observing
        if not self.observing:
            self.stop_writing()

    def stop_writing(self) -> None:
        if not self._writes_tokens:
            self.set_up(f"p{process}.run('kernels = OneWordKernels()')" for process in self.processes)
        self._writes_tokens = True

    def take(self, step: IpcStep) -> None:
        if self.observing:
            self._seen.append(self._observe(self.run_step(step)))
        elif repeated := step.in_rounds():
            super().take(repeated)

    def _observe(self, effects: Effects) -> StepObservation:
        model, seen = self.model, StepObservation({})
        # The waiter reads first, since a read by the writer would finish the write that it must wait for.
        order = sorted(
            model.running, key=lambda each: (each != effects.waiter, each != effects.write_queued_in)
        )
        for process in order if effects.can_be_observed else ():
            state = f"process_state(kernels, tensors, {model.readable_in(process)})"
            seen.processes[process] = self.observe(f"p{process}.evaluate({state!r})")
        if effects.allocated is not None:
            seen.address = self.recorded(
                f"p{model.holder(effects.allocated)}.evaluate('addresses[{model.number}]')"
            )
        if effects.exported is not None:
            seen.handle = self.recorded(f"handles[{model.number}]")
        if (tensor := effects.received) is not None:
            seen.imported = self.recorded(f"p{model.holder(tensor)}.evaluate('imports[{tensor}]')")
        if effects.dropped_last_import_in is not None:
            seen.mapped = self.recorded(
                f"p{effects.dropped_last_import_in}.evaluate('mapping.before_and_after')"
            )
        if effects.exit_status_from is not None:
            seen.exit_status = self.recorded("status")
        return seen


def play(call: Call, host: Host) -> Observation:
    """The driver may lose what torch has given back, so a program that is quick to repeat is followed up."""
    with closing(SequenceExecutor(call, host)) as executor:
        program, leaks = executor.observe_program(), {}
        memories = executor.model.memories
        quick = all(step.is_quick_to_repeat for step in executor.steps)
        if quick and executor.steps and _KNOWN_LEAKS[mode_of(call["settings"])] not in host.known:
            executor.stop_writing()  # this may free a buffer, which would hide a rise
            before = executor.read_counters()
            taken = sum(memory.size for memory in memories) + 2**25 * len(executor.steps)
            executor.run_round()
            leaks = follow_up(executor, before, taken, call, host)
        return {"program": program, "leaks": leaks}


def play_in_a_probe(call: Call, host: Host) -> Observation:
    """During the feature probe, the host does not know yet what it lacks, such as kernels."""
    host.cannot = call["cannot"]
    return play(call, host)
