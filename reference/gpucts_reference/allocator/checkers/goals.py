"""The coverage goals that a step reaches. A full run fails if it misses one that the device should reach."""

from collections.abc import Iterator

from gpucts_reference.allocator import EDGES, QUANTUM
from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.model import Block
from gpucts_reference.allocator.observation import SHRINKS
from gpucts_reference.allocator.spans import Span, overlap

BASIC_GOALS = (
    *(f"size near {name}" for name in EDGES),
    *("small block", "large block", "capture failed"),
    *("out of memory", "allocation after out of memory", "cache released under a cap"),
    *("allocate under queued work", "empty_cache under queued work"),
)
"""Each kind of step is a goal too."""
POOL_GOALS = ("block in a pool",)
EXPANDABLE_GOALS = ("hole made", "hole refilled")
PROGRAM_GOALS = (
    "block in an entered pool",
    "block in a capture",
    "step of another thread",
    "step beside a capture",
)


class Goals:
    def __init__(self) -> None:
        self._holes: list[Span] = []
        self._ran_out = False

    def __call__(self, history: History) -> Iterator[str]:
        now = history.now
        if history.previous is None or now.skipped or now.effects.ends_program:
            return
        yield now.op if history.outcome == "done" else history.outcome
        self._ran_out |= history.outcome == "out of memory"
        if now.thread:
            yield "step of another thread"
        if history.model.is_beside_a_capture(now.thread):
            yield "step beside a capture"
        yield from (f"{now.op} under queued work" for work in now.seen.queued or () if work.busy_at_start)
        yield from self._of_holes(history)
        if now.effects.request and history.outcome == "done":
            yield from self._of_request(history, now.effects.request)

    def _of_holes(self, history: History) -> Iterator[str]:
        edges = {edge for run in history.ledger.mapped for edge in run}
        for action, address, size in history.trace:
            changed = address, address + size
            if action == "segment_unmap" and {*changed} <= edges:
                self._holes.append(changed)
                yield "hole made"
            elif action == "segment_map" and any(overlap(changed, hole) for hole in self._holes):
                yield "hole refilled"

    def _of_request(self, history: History, block: Block) -> Iterator[str]:
        yield "large block" if history.settings.is_large(block.size) else "small block"
        yield from (f"size near {name}" for name, edge in EDGES.items() if abs(block.size - edge) <= QUANTUM)
        if history.effects.request_names_a_pool:
            yield "block in a pool"
        elif block.pool is not None:
            yield "block in a capture" if history.model.capture else "block in an entered pool"
        if self._ran_out:
            yield "allocation after out of memory"
        if history.model.limit is not None and history.spans_of(SHRINKS):
            yield "cache released under a cap"
