"""Worker side: play a sequence of steps on torch's allocator, and look at everything after each.

A step that names something which is not there is skipped, as after a request that was refused.
"""

from functools import cache, partial
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.needs import sequence_needs
from gpucts_cases.allocator.worker.pools import lender_of, listed_segments
from gpucts_cases.allocator.worker.program import Program, is_capture_error
from gpucts_cases.allocator.worker.readings import host_checksum, is_pinned, pinned_statistics
from gpucts_cases.allocator.worker.snapshots import current_settings
from gpucts_cases.allocator.worker.trap import Trap
from gpucts_cases.kits.worker.card import select_card
from gpucts_cases.kits.worker.remote import Remote

_abandoned: list[object] = []
"""After an error, freeing a sequence's pools and graphs in any order could add an abort of our making."""


@cache
def _out_of_memory_events() -> tuple[list[object], list[object]]:
    """Of two observers, which cannot be detached, so a process keeps them."""
    logs: tuple[list[object], list[object]] = [], []
    for log in logs:
        torch._C._cuda_attach_out_of_memory_observer(partial(_note, log))  # type: ignore[attr-defined]
    return logs


def _note(log: list[object], *event: object) -> None:
    """An observer is there to look at the allocator, so no lock may keep it out."""
    log.append((*event, torch.cuda.memory_allocated()))


def _times_observed() -> int:
    """Since the last question, by the observer that has heard less."""
    count = min(map(len, _out_of_memory_events()))
    for log in _out_of_memory_events():
        log.clear()
    return count


class Observer:
    def __init__(self, call: Call, host: Host, brief: bool = False) -> None:
        select_card(call, host)
        self.steps, self.settings, self.host = call["steps"], call["settings"], host
        self.ops = {step["op"] for step in self.steps}
        refused = {step["function"] for step in self.steps if "function" in step}
        torch.cuda.synchronize()  # the trap needs a driver that has started
        self.program = Program(call, host, Trap(refused, host) if refused else None, brief)
        self.refusals = 0
        _times_observed()

    def play(self) -> Observation:
        program = self.program
        opening = program.seen | {"size": program.reader.sums.nbytes} | self._look()
        seen: Observation = {"opening": opening, "steps": []}
        for step in self.steps:
            seen["steps"].append(after := self._take(step))
            if "stopped" in after:
                break
        return seen

    def finish(self) -> dict[str, Any]:
        self.program.finish()
        if self.ops & {"pin", "begin_capture"}:  # a capture leaves an empty pool in that cache
            torch._C._host_emptyCache()
        closing = self.program.seen | self._look()
        if "configure" in self.ops:  # a new worker would cost a context
            self.program.configure(self.settings)
        closing["still pinned"] = sum(map(is_pinned, self.program.once_pinned))
        torch.cuda.memory._record_memory_history(None)
        return closing

    def attempt(self, step: dict[str, Any]) -> None:
        trap = self.program.trap
        if trap:
            self.refusals, trap.armed = trap.refusals, True
        reserved = torch.cuda.memory_reserved() if self.program.limit and "size" in step else 0
        try:
            self.program.take(step)
        except RuntimeError as error:
            self._explain(step, error, reserved)
        if trap:
            trap.armed = False

    def may_wait(self, step: dict[str, Any]) -> bool:
        """Queued work must last into the next step, and a capture forbids waiting for the card."""
        return not (step["op"].endswith("_busy") or self.program.capture or "stopped" in self.program.seen)

    def _take(self, step: dict[str, Any]) -> dict[str, Any]:
        self.attempt(step)
        program, seen = self.program, self.program.seen
        if self.may_wait(step):
            seen["queued"] = seen.get("queued", []) + program.reader.read_queued()
        if self.may_wait(step) and program.reads:
            blocks = {name: block.data for name, block in program.blocks.items()}
            seen["contents"] = program.reader.read_blocks(blocks, program.number, step.get("block"))
            seen["pinned"] = {name: host_checksum(data) for name, data in program.pinned.items()}
        return seen | self._look(totals=step["op"] == "empty_cache")

    def _explain(self, step: dict[str, Any], error: RuntimeError, reserved_before: int) -> None:
        """Notes an error that the sequence has asked for, and raises any other."""
        program, out_of_memory = self.program, isinstance(error, torch.cuda.OutOfMemoryError)
        capture, of_capture = program.capture, is_capture_error(error)
        asserted = "INTERNAL ASSERT" in str(error)
        needed = partial(program.snapshots.needed, reserved_before=reserved_before)
        capped = program.limit and "size" in step and needed(step["size"]) >= program.limit
        if program.trap and program.trap.refusals > self.refusals and not of_capture:
            program.seen["outcome"] = "out of memory" if out_of_memory else "refused"
            if asserted:
                program.seen["refusal"] = str(error)
        elif capped and (out_of_memory or asserted):
            program.seen |= {"outcome": "out of memory"} | ({} if out_of_memory else {"refusal": str(error)})
        elif capture and capture.disturbed and of_capture:
            program.threads.run(capture.thread, partial(program.end_capture, failed=True))
        else:
            try:
                if capture:  # which, left open, would pass for a dead context
                    program.threads.run(capture.thread, partial(program.end_capture, failed=True))
            finally:
                raise error  # if it says out of memory, the harness finds out whether the card is full

    def _look(self, totals: bool = True) -> dict[str, Any]:
        program, host = self.program, self.host
        seen = program.snapshots.read(totals)
        seen["observed"], seen["holds"] = _times_observed(), {}
        if totals and "programs" not in host.cannot:
            seen["listed"] = listed_segments(host.index, program.pools.values())
        if program.trap:
            seen["holds"] = program.trap.holdings()
            seen["refusals"] = program.trap.refusals - self.refusals
        if program.has_lent:
            lender = lender_of(host.backend, str(host.library), host.index)
            seen["holds"]["the pluggable allocator's memory"] = sum(
                size for size, _, _ in lender.lent.values()
            )
            if lender.complaints:
                seen["side effect"] = lender.complaints.pop()
        if "pin" in self.ops and "pinned statistics" not in host.cannot:
            try:
                seen |= pinned_statistics()
            except KeyError:  # there are none before the first pinned block
                if program.pinned:
                    raise
        if program.limit and not program.crowded and "programs" not in host.cannot:
            seen["cap"] = round(
                torch.cuda.get_per_process_memory_fraction(host.index) * program.snapshots.capacity
            )
        return seen


def play(call: Call, host: Host) -> Observation:
    host.need(*sequence_needs(call))
    host.retire()  # unless all goes well
    if call.get("exit"):
        return _play_and_exit(call, host)
    _abandoned.append(observer := Observer(call, host))
    settings = current_settings() if "configure" in observer.ops else None
    seen = observer.play()
    if not any("stopped" in after for after in seen["steps"]):
        seen["closing"] = observer.finish()
        _abandoned.clear()
        steps: list[dict[str, Any]] = [*call["steps"], {}]
        outcomes = zip(steps, [*seen["steps"], seen["closing"]], strict=True)
        failures = {step.get("failure") for step, after in outcomes if after["outcome"] == "capture failed"}
        lent = any(step.get("kind") == "use_on_oom" for step in call["steps"])
        host.retired = bool(
            seen["closing"]["segments"]
            or failures - {"exception"}
            or (lent and "dropped lenders" in host.cannot)  # see the entry dropped-pool-still-lends
            or (settings and current_settings() != settings)
        )
    return seen


def _play_and_exit(call: Call, host: Host) -> Observation:
    """Another process takes the steps, and then ends as a script does, with everything still alive."""
    other = Remote(host, Observer, call)
    seen: Observation = other.play()
    if "stopped" not in (last := [seen["opening"], *seen["steps"]][-1]):
        last["final exit status"] = other.exit()
    other.kill()
    host.retired = False
    return seen
