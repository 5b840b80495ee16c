"""The history that the checkers read: each step's effects on the model, beside what was observed after it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpucts_reference.allocator import QUANTUM, Settings
from gpucts_reference.allocator.ledger import Ledger
from gpucts_reference.allocator.model import Effects, Model
from gpucts_reference.allocator.observation import Outcome, Segment, StepObservation, TraceEvent
from gpucts_reference.allocator.problems import Place
from gpucts_reference.allocator.spans import Span
from gpucts_reference.problems import Problem


@dataclass
class Moment:
    """One step. The program's start and its cleanup count as steps too."""

    op: str
    """Only for coverage goals and the regions of known defects. Checkers go by the effects."""
    thread: int
    effects: Effects
    seen: StepObservation
    skipped: bool = False
    may_ruin_capture: bool = False
    """A capture was open that another thread had disturbed."""
    invalid_pool: int | None = None
    """The pool of a capture that the driver has just invalidated."""


class History:
    """As of the latest step. `advance` works out once what several checkers need."""

    def __init__(self, settings: Settings, model: Model, reads_contents: bool) -> None:
        self.settings = self.requested_settings = settings
        """The first are in effect. They differ only if the latest step has failed to set an option."""
        self.model, self.ledger, self.reads_contents = model, Ledger(), reads_contents
        self.ledger_problems: list[Problem] = []
        self.previous: StepObservation | None = None
        """What was seen after the step before."""
        self._latest: StepObservation | None = None
        self.reserved_before = 0
        self.addresses: list[int] = []
        self.mem_pools: set[int] = set()
        """All that there have been."""
        self.pools_of_invalid_captures: set[int | None] = set()
        self.had_invalid_capture = False
        self.capture_state: set[int] = set()
        """The addresses of what captures have allocated for the random number generator."""
        self.unexplained_events: list[TraceEvent] = []
        self.missing_events: list[TraceEvent] = []
        self.expected_events: list[TraceEvent] = []

    def advance(self, now: Moment) -> None:
        self.previous, self._latest = self._latest, now.seen
        self.now, self.effects, self.seen = now, now.effects, now.seen
        self.outcome: Outcome = now.seen.ending.outcome
        self.segments, self.trace = now.seen.snapshot.segments, self._trace_without_a_failed_free()
        self.addresses += now.seen.addresses
        for block, address in zip(now.effects.allocated, now.seen.addresses, strict=False):
            block.address = address
        self.mem_pools.update(self.model.pools.values())
        if now.invalid_pool is not None:
            self.pools_of_invalid_captures.add(now.invalid_pool)
        if self.outcome == "capture failed" and now.effects.capture_failure != "exception":
            self.had_invalid_capture = True
        self._follow_settings()
        self.reserved_before = self.ledger.reserved
        self.ledger_problems = [problem for event in self.trace for problem in self.ledger.enter(*event)]
        self._match_events()
        self._follow_borrowed_memory()

    def place(self, address: int) -> Place:
        distances = [abs(address - each) for each in self.addresses]
        nth = min(reversed(range(len(distances))), key=distances.__getitem__, default=0)
        return Place(address, nth, address - self.addresses[nth] if distances else 0)

    def spans_of(self, actions: tuple[str, ...]) -> list[Span]:
        """Of this step's trace events."""
        return [(start, start + size) for action, start, size in self.trace if action in actions]

    def live_blocks(self) -> Iterator[tuple[int, int, Segment]]:
        """In the snapshot: the address, the size and the segment of each."""
        for segment in self.segments:
            for address, size, _, state in segment.blocks:
                if state == "active_allocated":
                    yield address, size, segment

    @property
    def pool_entered(self) -> bool:
        return bool(self.model.entered_pools()) or self.effects.request_names_a_pool

    def facts(self) -> dict[str, Any]:
        """What the regions of known defects can ask about this step."""
        model = self.model
        return {
            "op": self.now.op,
            "pool_entered": self.pool_entered,
            "frees_pending": self._had_pending_frees,
            "unmapped": bool(self.spans_of(("segment_unmap",))),
            "capturing": model.capture is not None,
            "beside_capture": model.is_beside_a_capture(self.now.thread),
            "holds_recorded": any(
                block.recorded for block in (*model.blocks.values(), *model.pinned.values())
            ),
        }

    def _trace_without_a_failed_free(self) -> list[TraceEvent]:
        """torch traces and counts a free that then fails. Only a ruined capture's blocks are freed later."""
        trace = self.seen.snapshot.trace
        if self.outcome not in ("refused", "capture failed"):
            return trace
        others = [at for at, (action, _, _) in enumerate(trace) if not action.startswith("free_")]
        if not others or trace[others[-1]] not in [
            ("segment_free", s.address, s.size) for s in self.segments
        ]:
            return trace
        self.ledger.events["segment_free"] += 1
        return trace[: others[-1]] + trace[others[-1] + 1 :]

    def _follow_settings(self) -> None:
        effects, ledger = self.effects, self.ledger
        self._had_pending_frees = bool(ledger.pending_frees)
        if effects.resets == "peak":
            ledger.peak = ledger.reserved
        elif effects.resets == "accumulated":
            ledger.events.clear()
        if effects.spare_memory is not None:
            self.model.limit = ledger.reserved + effects.spare_memory
        if effects.options is not None:
            self.requested_settings = replace(self.settings, **effects.options)
            shown = dict(self.seen.options or {})
            if isinstance(self.requested_settings.roundup_power2_divisions, str) and shown.get(
                "roundup_power2_divisions"
            ):
                del shown["roundup_power2_divisions"]  # the snapshot has torch's reading of the list
            self.settings = replace(self.requested_settings, **shown)

    def _match_events(self) -> None:
        """Sorts the trace's requests and frees into those that the step explains, and the others."""
        effects = self.effects
        expected = [("alloc", block.address, block.size) for block in effects.allocated]
        expected += [("free_requested", block.address, block.size) for block in effects.freed]
        if effects.request and self.outcome == "out of memory" and not self.seen.ending.internal_assert:
            events = [("oom", 0, size) for size in self.settings.roundings(effects.request.size)]
            expected.append(next((event for event in events if event in self.trace), events[0]))
        self.expected_events, self.missing_events, self.unexplained_events = expected, [*expected], []
        for event in self.trace:
            action, address, size = event
            if event in self.missing_events:
                self.missing_events.remove(event)
            elif self.outcome == "capture failed" and address in self.seen.addresses:
                continue  # granted, but it could not be written
            elif action == "alloc" and effects.starts_capture and size <= QUANTUM:
                self.capture_state.add(address)
            elif action == "free_requested" and address in self.capture_state:
                self.capture_state.remove(address)
            elif action in ("alloc", "free_requested", "oom"):
                self.unexplained_events.append(event)

    def _follow_borrowed_memory(self) -> None:
        """A request outside pools that would run out of memory may be served by a use_on_oom pool."""
        outside_pools = {block.address: block for block in self.effects.allocated if block.pool is None}
        if outside_pools and self.model.may_run_out:
            for address, _, segment in self.live_blocks():
                if address in outside_pools and self.model.pool_kinds.get(segment.pool) == "use_on_oom":
                    outside_pools[address].pool = segment.pool
