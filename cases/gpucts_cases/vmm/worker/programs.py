"""What a worker does with each kind of program."""

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from gpucts.host import Call, Host, Observation
from gpucts_cases.kits.worker.counters import FDS
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up
from gpucts_cases.kits.worker.remote import Died
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.handles import Churn, Create
from gpucts_cases.vmm.steps.sharing import Exit, Import
from gpucts_cases.vmm.worker.executor import CALL_ERRORS, VmmExecutor
from gpucts_cases.vmm.worker.readings import error_text
from gpucts_cases.vmm.worker.sequence import ATTEMPT, RoundFailed, SequenceExecutor

_PROGRAMS_PER_WORKER = 50
"""So that a driver which leaks fails the cases about leaks, and does not starve the others."""
_MOST_STEPS_TO_REPEAT = 500
"""For a counter that also rises by chance. The count of fds does not."""
_LEAKING_STEPS = {"imported-handle-leaks": Import, "release-frees-nothing": Create}
_programs = itertools.count(1)


@contextmanager
def _running(call: Call, host: Host) -> Iterator[SequenceExecutor]:
    with closing(SequenceExecutor(call, host)) as executor:
        try:
            yield executor
        except RoundFailed:
            if not executor.stopped:  # it came from a process that was confirming a leak
                raise
        if not executor.stopped:
            executor.keep_second()
    leaves_traces = call.keys() & {"first_fd", "keeps_reservations"}
    if executor.stopped or leaves_traces or next(_programs) == _PROGRAMS_PER_WORKER:
        host.retire()


def run_sequence(call: Call, host: Host) -> Observation:
    """With "reuse", it then runs that many times more, at full speed, in the address space that it freed."""
    if call.keys() & {"reuse", "concurrent_threads"} and host.backend == "rocm":  # see fence.py
        host.retire()
    leaks: dict[str, Any] = {}
    with _running(call, host) as executor:
        steps = executor.steps
        is_long = len(steps) > _MOST_STEPS_TO_REPEAT or any(isinstance(step, Churn) for step in steps)
        before = {
            name: level for name, level in executor.read_counters().items() if name == FDS or not is_long
        }
        executor.play()
        for _ in range(0 if executor.stopped else call.get("reuse", 0)):
            executor.run_round()
        if not executor.stopped and _can_be_repeated(executor):
            executor.call = call | {"gauges": [*before]}
            created = int(sum(step.chunks for step in steps if isinstance(step, Create)))
            leaks = follow_up(executor, before, created * executor.seen.chunk, executor.call, host)
            host.retired |= bool(leaks)
    return {"program": executor.seen, "leaks": leaks}


def _can_be_repeated(executor: SequenceExecutor) -> bool:
    """It must leave nothing on purpose, start no process in each round, and have no step known to leak."""
    host = executor.host
    left_out = (Exit, *(kind for defect, kind in _LEAKING_STEPS.items() if defect in host.known))
    return not host.retired and not any(isinstance(step, left_out) for step in executor.steps)


def run_repeatedly(call: Call, host: Host) -> Observation:
    call = call | {"steps left out": _invalid_steps_without_an_error(call, host)}
    leaks: dict[str, Any] = {}
    with _running(call, host) as executor:
        executor.play()
        if not executor.stopped:
            leaks = find_leaks(executor, call, host)
        if any(found.outcome != "clear" for found in leaks.values()):
            host.retire()
    return {"program": executor.seen, "leaks": leaks}


def _invalid_steps_without_an_error(call: Call, host: Host) -> list[int]:
    """Returns the numbers of those that cannot be repeated. After each, a new process tries the rest."""
    steps = [*enumerate(VmmStep.parse(call["steps"]), 1)]
    waiting = [(number, step) for number, step in reversed(steps) if step.invalid]
    left_out = [number for number, _ in waiting]
    if call.get("journal", {}).get("until"):  # only the script for a crash or a hang needs these trials
        call = call | {"journal": {}}
    while waiting:
        invalid: tuple[int, VmmStep] | None = waiting.pop()
        with closing(VmmExecutor(call, host)) as trial, suppress(Died, *CALL_ERRORS):
            for trial.number, step in steps:
                if not step.invalid:
                    trial.take(step)
            while invalid and _returns_an_error(trial, *invalid):
                left_out.remove(invalid[0])
                invalid = waiting.pop() if waiting else None
    return left_out


def _returns_an_error(trial: VmmExecutor, number: int, step: VmmStep) -> bool:
    trial.number = number
    try:
        trial.run_step(step, ATTEMPT)
    except CALL_ERRORS as error:
        return bool(error_text(error))
    return False


def run_outside_contract(call: Call, host: Host) -> Observation:
    """The program ends with an invalid step of the second process, and that process's exit."""
    with _running(call, host) as executor:
        executor.play()
    return {"program": executor.seen, "leaks": {}}


def run_forbidden(call: Call, host: Host) -> Observation:
    host.need("enforcement")
    return run_outside_contract(call, host)
