"""What a worker does with each kind of sequence."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import DriverError
from gpucts_cases.kits.worker.gauges import DEVICE_MEMORY, FDS
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up
from gpucts_cases.kits.worker.remote import Died
from gpucts_cases.vmm.worker.processes import Processes

_CALLS_PER_WORKER = 50
"""So that a driver which leaks fails the cases about leaks, and does not starve the others."""
_MOST_STEPS_TO_REPEAT = 500
"""For a gauge that also rises by chance. The count of fds does not."""
_LEAKING_STEPS = {"imported-handle-leaks": "import", "release-frees-nothing": "create"}
_calls = itertools.count(1)


class Refused(Exception):
    """The sequence cannot go on."""


class SequenceRounds(Processes):
    """A refused SetAccess must change nothing, so the sequence goes on. Any other refusal ends it."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.seen: Observation = {"chunk": self.living[0].chunk, "steps": [], "refused on repeat": {}}

    def observe(self) -> None:
        """Notes each step's outcome and the state after it."""
        for step in self.call["steps"]:
            self.seen["steps"].append(outcome := self.take(step))
            _go_on(step, outcome)
            outcome["state"] = self.state(whole=step is self.call["steps"][-1] or step.get("chunks", 0) > 32)

    def finish_round(self) -> None:
        if refused := self.tidy():
            raise Refused(refused)

    def run_round(self, misuse: bool = True) -> None:
        for number, step in enumerate(self.call["steps"]):
            outcome = self.take(step | {"brief": "gauges" in self.call})
            _go_on(step, outcome)
            if outcome["refused"]:
                self.seen["refused on repeat"][number] = outcome["refused"]
        for step in self.call.get("misuse", ()) if misuse else ():
            self.take(step)
        self.finish_round()

    def run_doubled_round(self) -> None:
        for process in self.living:
            process.set_chunk(2 * self.seen["chunk"])
        self.run_round(misuse=False)  # half of a doubled chunk is aligned, and so would be accepted
        for process in self.living:
            process.set_chunk(self.seen["chunk"])

    def read_gauges(self) -> dict[str, int]:
        readings = [process.gauges() for process in self.living]
        return {
            gauge: readings[0][gauge] if gauge == DEVICE_MEMORY else sum(each[gauge] for each in readings)
            for gauge in self.call["gauges"]
        }


def _go_on(step: dict[str, Any], outcome: dict[str, Any]) -> None:
    if outcome["refused"] and step["op"] != "set_access":
        raise Refused(f"{step['op']}: {outcome['refused']}")


@contextmanager
def _running(call: Call, host: Host) -> Iterator[SequenceRounds]:
    with closing(SequenceRounds(call, host)) as rounds:
        rounds.seen["ended by"] = None
        try:
            yield rounds
            rounds.keep_second()
        except Refused as refusal:
            rounds.seen["ended by"] = str(refusal)
    if (
        rounds.seen["ended by"]
        or call.keys() & {"first_fd", "keeps_reservations"}
        or next(_calls) == _CALLS_PER_WORKER
    ):
        host.retire()


@contextmanager
def _rivals(call: Call, host: Host) -> Iterator[None]:
    """Threads take the same steps all the while, on memory of their own, to which they write zeros."""
    over = threading.Event()

    def repeat() -> None:
        rounds = SequenceRounds(call | {"gauges": []}, host)
        if host.backend != "cpu":
            rounds.living[0].driver.make_current()
        while not over.is_set():
            rounds.run_round()

    with ThreadPoolExecutor() as threads:
        rivals = [threads.submit(repeat) for _ in range(call.get("rivals", 0))]
        try:
            yield
        finally:
            over.set()
    for rival in rivals:
        rival.result()


def run_sequence(call: Call, host: Host) -> Observation:
    """With "reuse", it then runs that many times more, at full speed, in the address space that it freed."""
    if call.keys() & {"reuse", "rivals"} and host.backend == "rocm":  # see fence.py
        host.retire()
    with _running(call, host) as rounds:
        long = len(call["steps"]) > _MOST_STEPS_TO_REPEAT or any("times" in step for step in call["steps"])
        before = {name: level for name, level in rounds.living[0].gauges().items() if name == FDS or not long}
        with _rivals(call, host):
            rounds.observe()
        rounds.finish_round()
        for _ in range(call.get("reuse", 0)):
            rounds.run_round()
        if _can_be_repeated(call, host):
            rounds.call = call | {"gauges": [*before]}
            taken = sum(step["chunks"] for step in call["steps"] if step["op"] == "create")
            rounds.seen["leaks"] = follow_up(rounds, before, taken * rounds.seen["chunk"], rounds.call, host)
            host.retired |= bool(rounds.seen["leaks"])
    return rounds.seen


def _can_be_repeated(call: Call, host: Host) -> bool:
    """With nothing left on purpose, no new process in each round, and no step that is known to leak."""
    left_out = {"exit", *(op for defect, op in _LEAKING_STEPS.items() if defect in host.known)}
    return not left_out & {step["op"] for step in call["steps"]} and not host.retired


def _refused_misuse(call: Call, host: Host) -> list[dict[str, Any]]:
    """Only that can be repeated. After any other outcome, a new process tries the rest."""
    refused, waiting = [], call.get("misuse", [])[::-1]
    while waiting:
        with closing(SequenceRounds(call, host)) as rounds, suppress(Died, DriverError, Refused):
            step = waiting.pop()
            rounds.observe()
            while rounds.take(step)["refused"]:
                refused.append(step)
                if not waiting:
                    break
                step = waiting.pop()
    return refused


def run_repeatedly(call: Call, host: Host) -> Observation:
    call = call | {"misuse": _refused_misuse(call, host)}
    with _running(call, host) as rounds:
        rounds.observe()
        rounds.finish_round()
        rounds.seen["leaks"] = find_leaks(rounds, call, host)
        if any(found["outcome"] != "clear" for found in rounds.seen["leaks"].values()):
            host.retire()
    return rounds.seen


def run_outside_contract(call: Call, host: Host) -> Observation:
    """After the sequence, the second process takes a last step that it may not survive."""
    with _running(call, host) as rounds:
        rounds.observe()
        if not any(outcome["refused"] for outcome in rounds.seen["steps"]):
            rounds.seen["last"] = last = _take_last(rounds, call["last"])
            if last.get("refused") and call["last"].get("by") != "kernel":
                rounds.keep_second()
        rounds.close()
        rounds.seen["survivor"] = rounds.state()
        rounds.finish_round()
    return rounds.seen


def run_forbidden(call: Call, host: Host) -> Observation:
    host.need("enforcement")
    return run_outside_contract(call, host)


def _take_last(processes: Processes, step: dict[str, Any]) -> dict[str, Any]:
    last: dict[str, Any] = {}
    try:
        try:
            last |= processes.take(step)
        except DriverError as error:  # HIP calls a size that it dislikes out of memory
            last["refused"] = str(error)
        # The state is of no interest after a fault, and unsafe to read after most misuse that was accepted.
        if step["op"] == "unmap" or bool(last["refused"]) != (step["op"] in ("read", "write")):
            last["state"] = processes.state()
    except Died:
        last["died"] = True
    return last
