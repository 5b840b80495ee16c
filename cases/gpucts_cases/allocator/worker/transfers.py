"""Runs a program of copies. It is compiled whole, since latency between steps would hide a missing wait."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps.needs import transfer_needs
from gpucts_cases.allocator.steps.transfers import New, TransferStep
from gpucts_cases.allocator.worker import helpers
from gpucts_cases.kits.steps.executor import Executor
from gpucts_cases.kits.steps.lines import on_thread
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up
from gpucts_reference.allocator.observation import TransfersObservation
from gpucts_reference.allocator.transfers import PERIOD, Buffers

_CALLS_PER_WORKER = 16
"""Its resident memory grows from call to call."""
_calls = itertools.count(1)


class TransferExecutor(Executor[TransferStep]):
    """In rounds, the slow work is left out."""

    helpers = helpers.__name__
    counters = "gpu_counter()"

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(TransferStep.parse(call["steps"]), call, host)
        self.new_buffers = [step for step in self.steps if isinstance(step, New)]
        host.need(*transfer_needs(call))
        self._gpus = {"card": host.index}
        if host.peer is not None and any(step.home == "peer" for step in self.new_buffers):
            self._gpus["peer"] = host.peer
        self._has_threads = any(step.thread for step in self.steps)
        self.set_up([f"torch.cuda.set_device({host.index})", "torch.cuda.empty_cache()"])
        if self._has_threads:
            self.set_up(["threads = Threads()"])

    def start(self) -> None:
        self._model, self._lines = Buffers(), [*self._start_lines()]

    def take(self, step: TransferStep) -> None:
        if not self.observing:
            step = replace(step, **dict.fromkeys(step.has_delays, 0))
        self._lines += on_thread(step.thread, step.code(self._model))
        step.take(self._model)

    def clean_up(self) -> None:
        for home in reversed(self._gpus):
            self._lines += [f"torch.cuda.set_stream({home}_streams[0])", "torch.cuda.synchronize()"]
        self._lines.append("del noise, buffers, graphs")
        self._lines.append("torch.cuda.synchronize()")  # cudaMallocAsync frees in order
        self.run([*self._lines, "torch.cuda.empty_cache()"])

    def close(self) -> None:
        if self._has_threads:
            self.run(["threads.close()"])

    def _start_lines(self) -> Iterator[str]:
        periods = max((step.size for step in self.new_buffers), default=0) // PERIOD + 2
        yield f"noise = {{'pinned': torch.arange({PERIOD}, dtype=torch.uint8).repeat({periods})}}"
        for home, gpu in self._gpus.items():
            others = f"(torch.cuda.Stream({gpu}, priority) for priority in (0, -1, 0))"
            yield f"{home}_streams = [torch.cuda.default_stream({gpu}), *{others}]"
            yield f"{home}_event = torch.cuda.Event()"
            yield f"noise[{home!r}] = noise['pinned'].cuda({gpu})"
            yield f"torch.cuda.synchronize({gpu})"
        yield "buffers, graphs, readings = {}, {}, {}"


def transfer(call: Call, host: Host, repeatedly: bool = False) -> Observation:
    with closing(TransferExecutor(call, host)) as executor:
        host.retire()  # unless all goes well
        before = executor.read_counters()
        executor.run(['torch.empty(1, device="cuda")'])  # leaves a segment, whose kind proves the mode
        backend = executor.observe("torch.cuda.get_allocator_backend()")
        kinds = [] if "backend" in call else executor.observe("segment_kinds()")
        executor.play()
        left = executor.observe("torch.cuda.memory_allocated(), torch.cuda.memory_reserved()")
        seen = TransfersObservation(backend, kinds, executor.observe("readings"), *left)
        taken = 2**27 + sum(step.size for step in executor.new_buffers)  # and a few chunks for each stream
        leaks = follow_up(executor, before, taken, call, host)
        host.retired = bool(leaks or any(left) or next(_calls) == _CALLS_PER_WORKER)
        if repeatedly and not host.retired:
            leaks = find_leaks(executor, call, host)
    return {"transfers": seen, "leaks": leaks}


def repeat_transfers(call: Call, host: Host) -> Observation:
    return transfer(call, host, repeatedly=True)
