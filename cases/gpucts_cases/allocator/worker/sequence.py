"""Runs a program of allocator steps, and observes everything after each step."""

from collections.abc import Iterator
from typing import Any

import torch

from gpucts.host import Call, Host
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.base import WAIT, on_stream
from gpucts_cases.allocator.steps.blocks import FreeBusy
from gpucts_cases.allocator.steps.graphs import BeginCapture, Capture, EndCapture, abort_capture_code
from gpucts_cases.allocator.steps.pinned import Pin, Prefetch
from gpucts_cases.allocator.steps.pools import LeavePool, NewPool, SleepAndWake
from gpucts_cases.allocator.steps.process import Cap, Configure, Refuse
from gpucts_cases.allocator.worker.captures import UserError, is_capture_error
from gpucts_cases.allocator.worker.contents import row_count
from gpucts_cases.allocator.worker.executor import TABLES, AllocatorExecutor
from gpucts_cases.kits.steps.lines import for_the_checks, on_thread, within
from gpucts_reference.allocator import Settings
from gpucts_reference.allocator.model import STREAMS, Effects, Model
from gpucts_reference.allocator.observation import (
    Ending,
    Holdings,
    ProgramObservation,
    Segment,
    StepObservation,
)
from gpucts_reference.allocator.spans import covers


class SequenceExecutor(AllocatorExecutor):
    """The GPU is waited for after each step, unless work is to stay queued or a capture is open."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.seen: list[StepObservation] = []
        """After the start, each step and the cleanup."""
        self._failing = sorted(
            {step.function for step in self.steps if isinstance(step, Refuse) and step.function}
        )
        self._is_pluggable = any(
            isinstance(step, SleepAndWake) or (isinstance(step, NewPool) and step.kind == "pluggable")
            for step in self.steps
        )
        self._has = {type(step) for step in self.steps}
        self._segments: list[Segment] = []
        self._addresses: list[int] = []
        self._readings_seen = self._row_sums_size = 0
        if self.other_gpu >= 0:  # statistics that a step could lose
            self.set_up(["torch.empty(1, device=other_gpu)", "torch.cuda.empty_cache()"])
        if self._is_pluggable:
            self.set_up(
                [f"pluggable_allocator = pluggable_allocator_of({host.backend!r}, {host.library!r}, gpu)"]
            )

    def observe_program(self) -> ProgramObservation:
        self.play()
        start, *steps = self.seen
        cleanup = steps.pop() if len(steps) > len(self.steps) else None
        return ProgramObservation(self._row_sums_size, start, steps, cleanup, exit_status=None)

    def start(self) -> None:
        super().start()
        self._readings_seen = 0
        self.run(self._start_lines())
        self._note_addresses(Effects())
        if self.observing:
            self._row_sums_size = self.observe("sums.nbytes")
            self._look(Ending(), Effects())

    def take(self, step: AllocatorStep) -> None:
        model = self.model
        if not self.observing:
            if (repeated := step.in_rounds()) is None:
                model.number += 1
                return
            step = repeated
        self.run([for_the_checks("row_sums.note_start()")])
        if step.can_run(model):
            ending, effects = self._attempt(step)
        else:
            ending, effects = Ending("skipped"), step.take(model)
        self._note_addresses(effects)
        waits = not (effects.queued or model.capture or ending.stopped)
        if waits:
            self.run(WAIT)
        if self.observing:
            self._look(ending, effects, waits, touched=getattr(step, "block", None))
            self.stopped = ending.stopped
        else:
            # Those of the observed pass were checked there, where a known defect may cover them.
            self.observe(f"observer.fail_on_side_effects(other_than={self.call['checked side effects']})")

    def clean_up(self) -> None:
        if self.call.get("exit"):
            return
        ending, model = Ending(), self.model
        if model.injection:
            self.run(Refuse().code(model))
            model.injection = None
        if Cap in self._has:
            self.run(Cap().code(model))
            model.limit = None
        if model.capture:
            ending, _ = self._attempt(EndCapture(thread=model.capture.thread))
        self.run([for_the_checks("row_sums.note_start()"), *WAIT])
        self.run(self._cleanup_lines())
        self.model = Model()
        if self.observing:
            self._look(ending, Effects(empties_cache=True, ends_program=True, waits_first=True))
        if Configure in self._has:  # a new worker would cost a context
            self.run(Configure(settings=self.call["settings"]).code(model))
        self.run([for_the_checks("torch.cuda.memory._record_memory_history(None)")])
        if not self.observing:
            self.run(["gc.collect()"])  # or our own garbage would make the address space creep

    @property
    def _reads_contents(self) -> bool:
        return self.observing and not self.call.get("untouched")

    def _start_lines(self) -> Iterator[str]:
        yield "torch.cuda.synchronize()"
        if self._failing:
            hip = ", driver_of(host), host.library" if self.host.backend == "rocm" else ""
            yield f"injector = FaultInjector({self._failing}{hip})"
        yield self.kernels_line(self._reads_contents)
        if Cap in self._has:
            limit = "FullGpu(driver_of(host))" if self.call.get("crowded") else "MemoryLimit(gpu)"
            yield f"memory_limit = {limit}"
        yield for_the_checks(
            f"observer = Observer(host, other_gpu, {Settings(**self.call['settings']).large_chunk})"
        )
        for kind in "accumulated", "peak":  # which must leave the other GPU's statistics alone
            line = f"torch.cuda.reset_{kind}_memory_stats()"
            yield line if self.other_gpu >= 0 else for_the_checks(line)
        yield for_the_checks("restart_trace()")
        if self._is_pluggable:  # those of an earlier program's leak check
            yield for_the_checks("pluggable_allocator.take_frees_under_work()")
        sizes: dict[str, dict[int, int]] = {"blocks": {}, "pinned": {}}
        for step in self.steps:
            for table, name in step.sized():
                sizes[table][name] = max(sizes[table].get(name, 0), step.bytes_requested or 0)
        rows = sum(row_count(size) for table in sizes.values() for size in table.values())
        yield from on_stream(STREAMS, f"sums = empty({8 * rows + 8})  # where blocks are read to")
        yield for_the_checks(f"row_sums = RowSums(kernels, sums, {sizes['blocks']}, {sizes['pinned']})")

    def _cleanup_lines(self) -> Iterator[str]:
        if self.model.entered_pools():
            yield "left = [pool for stack in entered for _, pool in stack]  # none goes before all are left"
            for thread, pools in self.model.entered.items():
                for _ in pools:
                    yield from on_thread(thread, LeavePool(thread=thread).code(self.model))
        if self.has_threads and self.observing:  # rounds keep theirs, since new heaps would look like a leak
            yield "threads.close()"
        if self.model.entered_pools():
            yield "del left"
        yield for_the_checks("row_sums.sums = None")
        yield "del sums"
        for table in TABLES:
            if table == "blocks" or (table != "entered" and self.observe(f"len({table})")):
                yield f"{table}.clear()"
        yield "torch.cuda.empty_cache()"
        yield "torch.cuda.synchronize()"
        if self._failing:
            yield "injector.close()"
        if self._has & {
            Pin,
            Prefetch,
            BeginCapture,
            SleepAndWake,
        }:  # a capture leaves an empty pool in that cache
            yield "torch._C._host_emptyCache()"

    def _attempt(self, step: AllocatorStep) -> tuple[Ending, Effects]:
        """Runs the step, and takes it on the model."""
        model, capture = self.model, self.model.capture
        if step.may_replay:
            self._note_lost_graphs()
        ending = self._run_step(step)
        ruined = capture if ending.outcome == "capture failed" else None
        if ending.outcome != "done" or (isinstance(step, Capture) and step.failure):
            self.run(on_thread(step.thread, [*step.code_after_failure(model)] or ["pass"]))
        if ruined and not isinstance(step, EndCapture):
            self.run(on_thread(ruined.thread, abort_capture_code(model)))
        effects = step.take(model, failed=ending.outcome != "done")
        if ruined:
            model.discard_capture()
        if capture and not model.capture and self.observe(f"is_capturing(streams[{capture.streams[0]}])"):
            ending.outcome, ending.stopped = "still capturing", True
        ending.stopped |= bool(effects.replayed and effects.replayed.lost_its_memory)
        if effects.forks and self.observe("results.child_status") == "a hang":
            ending.stopped = True  # another would take the call past its time limit
        return ending, effects

    def _note_addresses(self, effects: Effects) -> None:
        self._addresses = self.observe("observer.take_addresses()")
        for block, address in zip(effects.allocated, self._addresses, strict=False):
            block.address = address

    def _run_step(self, step: AllocatorStep) -> Ending:
        model = self.model
        code = [
            for_the_checks("stream_watch.begin()"),
            *step.code(model),
            for_the_checks("stream_watch.end()"),
        ]
        lines, guards = self.lines_of(step, code), []
        injected_before = reserved_before = 0
        if model.limit is not None and step.bytes_requested:
            guards.append("contextlib.suppress(torch.cuda.OutOfMemoryError)")
            reserved_before = torch.cuda.memory_reserved()
        if model.injection:
            guards.append("injector.expecting_an_error()")
            lines, injected_before = within(["injector.armed()"], lines), self.observe("injector.injected")
        if isinstance(step, Capture) and step.failure:
            guards.append("contextlib.suppress(RuntimeError)")

        def injected() -> int:
            return int(self.observe("injector.injected")) - injected_before if model.injection else 0

        try:
            self.run(lines, guards)
        except RuntimeError as error:
            if ending := self._expected(step, error, injected(), reserved_before):
                ending.oom_message = str(error) if type(error) is torch.cuda.OutOfMemoryError else ""
                self.accept_error()
                return ending
            try:
                if model.capture:  # which, left open, would pass for a dead context
                    self.run(on_thread(model.capture.thread, abort_capture_code(model)))
            finally:
                raise error  # if it says out of memory, the harness finds out whether the GPU is full
        return Ending(injected_errors=injected())

    def _expected(
        self, step: AllocatorStep, error: RuntimeError, injected: int, reserved: int
    ) -> Ending | None:
        """How the step has ended, if the program has asked for this error."""
        capture, is_oom = self.model.capture, isinstance(error, torch.cuda.OutOfMemoryError)
        internal_assert = str(error) if "INTERNAL ASSERT" in str(error) else ""
        if isinstance(step, Capture) and step.failure:
            asked_for = (
                is_capture_error(error) if step.failure == "synchronize" else isinstance(error, UserError)
            )
            allocated_both = self.observe("len(addresses) - observer.addresses_seen") == 2
            return Ending("capture failed") if asked_for and allocated_both else None
        if injected and not is_capture_error(error):
            return Ending("out of memory" if is_oom else "refused", internal_assert, injected)
        if self.model.limit is not None and step.bytes_requested and (is_oom or internal_assert):
            needed = self.observe(f"observer.needed_for({step.bytes_requested}, {reserved})")
            if needed >= self.observe("memory_limit.bytes"):
                return Ending("out of memory", "" if is_oom else internal_assert, injected)
        disturbed = capture and (
            capture.disturbed or (capture.mode == "global" and step.thread != capture.thread)
        )
        return Ending("capture failed", "", injected) if disturbed and is_capture_error(error) else None

    def _note_lost_graphs(self) -> None:
        """A graph is not replayed without its memory."""
        model = self.model
        if not self.observing:
            self._segments = self.observe("read_segments()")
        for graph in *model.graphs.values(), *([model.capture.graph] if model.capture else []):
            in_pool = [each.span for each in self._segments if each.pool == graph.pool]
            graph.lost_its_memory = not all(covers(in_pool, block.span) for block in graph.writes)

    def _look(
        self, ending: Ending, effects: Effects, waited: bool = False, touched: int | None = None
    ) -> None:
        contents = queued = None
        if waited or effects.waits_first:
            queued = self.observe(f"row_sums.readings[{self._readings_seen}:]")
            self._readings_seen += len(queued)
        if waited and self._reads_contents:
            line = "checksums = row_sums.checksums(blocks)"
            # Loading its kernels waits for the GPU, so a script must not first do that behind queued work.
            self.run([line if FreeBusy in self._has else for_the_checks(line)])
            contents = self.observe(f"observer.contents(checksums, blocks, pinned, {self.number}, {touched})")
        snapshot = self.observe(
            f"observer.snapshot(pools.values(), thorough={effects.empties_cache or not self.number})"
        )
        self._segments, addresses, self._addresses = snapshot.segments, self._addresses, []
        side_effects, results = self.observe("observer.take_side_effects(), observer.take_results()")
        reads_limit = self.model.limit is not None and not self.call.get("crowded")
        self.seen.append(
            StepObservation(
                ending,
                addresses,
                snapshot,
                side_effects,
                pluggable_allocator_errors=self._if(self._is_pluggable, "pluggable_allocator.take_errors()")
                or [],
                pluggable_frees_under_work=self._if(
                    self._is_pluggable, "pluggable_allocator.take_frees_under_work()"
                )
                or 0,
                oom_observer_calls=self.observe("take_oom_observer_calls()"),
                holdings=Holdings(
                    driver_bytes=self._if(self._failing, "injector.bytes_held()"),
                    reservations=self._if(self._failing, "injector.reservations_held()"),
                    pluggable_bytes=self._if(self._is_pluggable, "pluggable_allocator.bytes_held()"),
                    pinned_blocks=self._if(effects.ends_program, "sum(map(is_pinned, pinned_addresses))")
                    or 0,
                ),
                limit=self._if(reads_limit and "programs" not in self.host.cannot, "memory_limit.read()"),
                options=self._if(effects.options is not None, "current_options()"),
                queued=queued,
                contents=contents,
                pinned_statistics=self._pinned_statistics(),
                results=results,
            )
        )

    def _if(self, wanted: object, expression: str) -> Any:
        return self.observe(expression) if wanted else None

    def _pinned_statistics(self) -> Any:
        if not self._has & {Pin, Prefetch} or "pinned statistics" in self.host.cannot:
            return None
        return self.observe("pinned_statistics(required=bool(pinned))")
