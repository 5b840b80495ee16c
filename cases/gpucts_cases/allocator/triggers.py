"""Follows a program to find which situations it gets into that trigger known defects."""

from dataclasses import dataclass
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free, FreeBusy
from gpucts_cases.allocator.steps.graphs import BeginCapture, Capture, EndCapture
from gpucts_cases.allocator.steps.pinned import Unpin, UnpinBusy
from gpucts_cases.allocator.steps.pools import DropPool, EnterPool, LeavePool, NewPool
from gpucts_cases.allocator.steps.process import Cap, Refuse
from gpucts_reference.allocator import MIB, Settings
from gpucts_reference.allocator.model import Effects, Model

TRIGGERS = {
    "unmaps_in_use_from_other_gpu": "the default stream's memory is released in use, from another GPU",
    "expandable": "expandable segments are on, or are switched on",
    "invalid_capture": "the program synchronizes inside a capture, or another thread disturbs a global one",
    "uses_pool": "the program uses a MemPool",
    "outlives_shared_pool": "a block outlives a private pool that has held another block",
    "empties_under_pending_free": "empty_cache runs beside a pool in use, and a dropped one awaits a free",
    "nests_pools": "a thread that is in a pool enters another, or captures",
    "reenters_pool": "the program enters a pool that a thread or a capture is in",
    "recaptures_pool": "begin_capture names a MemPool whose earlier graphs are gone, or may have failed",
    "drops_pool_beside_another": "a MemPool goes while another is entered, or a capture is open or invalid",
    "frees_beside_capture": "a thread frees a block that is recorded on a stream which another is capturing",
    "unpins_beside_capture": "likewise a pinned block that has been copied on such a stream",
    "releases_beside_capture": "a thread takes a step that may give memory back while another is capturing",
    "releases_pool_beside_capture": "the same, after a private pool has gone",
    "drains_beside_global_capture": "the same, beside a global capture, while a free awaits other streams",
    "requests_beside_global_capture": "a thread makes a request beside one, while such a free is pending",
    "meets_deferred_free": "a thread asks or releases after a capture freed a block that its streams use",
    "oom_after_lowering_max_split": "an OOM may follow after that option was set below a classic block",
    "oom_in_a_pool": "a request goes to any private pool, under a memory limit or an injected error",
    "oom_in_a_graphs_pool": "a request goes to a graph's pool, under a memory limit or an injected error",
    "oom_beside_use_on_oom_pool": "an OOM may occur outside pools while a use_on_oom pool is entered",
    "oom_after_use_on_oom_pool": "an OOM may occur outside pools after a use_on_oom pool has gone",
    "oom_in_capture": "a request is made during a capture, under a memory limit or an injected error",
    "drops_graph_in_capture": "a graph goes while a capture is open, its own or another's",
    "pool_outlives_allocator": "the program keeps no reference to the allocator of a pluggable pool",
    "pluggable_under_work": "a block of a pluggable pool is freed while work on it is queued",
    "uploads_behind_another_stream": "batches are uploaded while an older one awaits another stream",
    "abandons_capture": "the program resets a graph whose capture has not ended",
}


@dataclass(frozen=True)
class _Before:
    """What was so before a step."""

    may_run_out: bool
    """The step is a request, and it may run out of memory."""
    releases: bool
    beside_capture: bool
    open_pools: set[int]
    mem_pools: set[int]
    graphs: int
    capturing: bool
    capture_may_fail: bool


class Tracker:
    """It assumes that every request is granted, and that any may go to a use_on_oom pool."""

    def __init__(self, call: Call) -> None:
        self.options: dict[str, Any] = dict(call["settings"])
        self.last_injection = Refuse()
        self._model, self._found = Model(), set[str]()
        self._note("expandable", self.options["expandable_segments"])
        self._other_gpu, self._exits = call.get("other_card", False), call.get("exit", False)
        self._pool_of_each_block: list[int | None] = []
        self._pools_with_capture_state = set[int | None]()
        self._captured_mem_pools = set[int | None]()
        self._pools_with_pending_frees = set[int | None]()
        self._default_stream_busy = self._free_pending = self._free_deferred_by_capture = False
        self._could_run_out = self._a_pool_has_gone = self._lowered_max_split = False
        self._largest_classic_block = 0
        for step in AllocatorStep.parse(call["steps"]):
            self.take(step)

    def found(self) -> set[str]:
        """The names in TRIGGERS that hold."""
        model = self._model
        at_the_end = ("invalid_capture" in self._found and self._mem_pools()) or (
            self._exits and model.entered_pools() - {*model.pools.values()}
        )
        return self._found | {"drops_pool_beside_another"} if at_the_end else self._found

    def triggers(self) -> set[str]:
        """Without those that trigger nothing alone, or nothing that a program's later steps would feel."""
        return self.found() - {
            "expandable",
            "uses_pool",
            "pluggable_under_work",
            "uploads_behind_another_stream",
        }

    def take(self, step: AllocatorStep) -> None:
        model = self._model
        may_run_out = step.asks_for_a_block and model.may_run_out
        before = _Before(
            may_run_out=may_run_out,
            releases=may_run_out or isinstance(step, EmptyCache | DropPool | LeavePool),
            beside_capture=model.is_beside_a_capture(step.thread),
            open_pools=model.open_pools(),
            mem_pools=self._mem_pools(),
            graphs=len(model.graphs),
            capturing=model.capture is not None,
            capture_may_fail=bool(model.capture and model.capture.disturbed),
        )
        self._before_using_pools(step, before)
        if before.beside_capture:
            self._beside_a_capture(step, before)
        self._follow_default_stream(step)
        if isinstance(step, EmptyCache | Capture) and step.can_run(model):  # torch.cuda.graph empties it too
            self._empty_cache()
        effects = step.take(model)
        self._note("pool_outlives_allocator", isinstance(step, NewPool) and step.outlives_allocator)
        self._note("uploads_behind_another_stream", effects.behind_another_stream)
        if work := effects.queued:
            self._note("pluggable_under_work", model.pool_kinds.get(work.block.pool) == "pluggable")
        self._follow_frees(step, effects, before)
        self._follow_max_split(effects, before)
        self._follow_pools(step, effects, before)
        self.options |= effects.options or {}
        self._note("expandable", self.options["expandable_segments"])
        self._note("uses_pool", step.pool_name is not None)
        self._could_run_out |= isinstance(step, Cap | Refuse)
        if isinstance(step, Refuse) and step.function:
            self.last_injection = step

    def _note(self, trigger: str, holds: object) -> None:
        if holds:
            self._found.add(trigger)

    def _mem_pools(self) -> set[int]:
        return {*self._model.pools.values(), *self._model.entered_pools()}

    def _pool_named_by(self, step: AllocatorStep) -> int | None:
        return None if step.pool_name is None else self._model.pools.get(step.pool_name)

    def _before_using_pools(self, step: AllocatorStep, before: _Before) -> None:
        model, pool = self._model, self._pool_named_by(step)
        self._note("reenters_pool", pool in model.pools_in_use() and not isinstance(step, DropPool))
        if isinstance(step, BeginCapture) and pool in self._captured_mem_pools:
            pool_has_no_graphs = all(graph.pool != pool for graph in model.graphs.values())
            self._note("recaptures_pool", pool_has_no_graphs or "invalid_capture" in self._found)
        enters = isinstance(step, Capture | BeginCapture | EnterPool) or (
            isinstance(step, Allocate) and step.pool is not None
        )
        self._note("nests_pools", enters and model.entered[step.thread])
        self._note("abandons_capture", isinstance(step, EndCapture) and step.abandon and model.capture)
        if before.may_run_out:
            targets = {pool, *model.entered[step.thread]}
            self._note("oom_in_a_graphs_pool", any(graph.pool in targets for graph in model.graphs.values()))
            if targets == {None}:
                use_on_oom = {each for each, kind in model.pool_kinds.items() if kind == "use_on_oom"}
                self._note("oom_beside_use_on_oom_pool", use_on_oom & model.entered_pools())
                self._note("oom_after_use_on_oom_pool", use_on_oom - before.open_pools)

    def _beside_a_capture(self, step: AllocatorStep, before: _Before) -> None:
        model, requests = self._model, step.asks_for_a_block
        assert model.capture
        if isinstance(step, Free) and (block := model.blocks.get(step.block)):
            self._note("frees_beside_capture", block.recorded & {*model.capture.streams})
        if isinstance(step, Unpin) and (block := model.pinned.get(step.pinned)):
            self._note("unpins_beside_capture", block.recorded & {*model.capture.streams})
        self._note("releases_beside_capture", before.releases)
        self._note("meets_deferred_free", self._free_deferred_by_capture and (before.releases or requests))
        if self._free_pending and model.capture.mode == "global":
            self._note("drains_beside_global_capture", before.releases)
            self._note("requests_beside_global_capture", requests)

    def _follow_default_stream(self, step: AllocatorStep) -> None:
        """The GPU is waited for after every step but those that leave work queued."""
        releases = isinstance(step, EmptyCache | DropPool)
        self._note("unmaps_in_use_from_other_gpu", self._default_stream_busy and releases and self._other_gpu)
        if isinstance(step, FreeBusy) and (block := self._model.blocks.get(step.block)):
            self._default_stream_busy |= block.stream == step.stream == 0
        self._default_stream_busy &= isinstance(step, FreeBusy | UnpinBusy)

    def _empty_cache(self) -> None:
        """torch first waits for the pending frees, unless a pool is in use."""
        if not self._model.pools_in_use():
            self._pools_with_pending_frees.clear()
        closed = self._pools_with_pending_frees - {None, *self._model.open_pools()}
        self._note("empties_under_pending_free", self._any_held_several_blocks(closed))

    def _any_held_several_blocks(self, pools: set[int | None]) -> bool:
        return any(self._pool_of_each_block.count(pool) > 1 for pool in pools)

    def _follow_frees(self, step: AllocatorStep, effects: Effects, before: _Before) -> None:
        model, recorded = self._model, [block for block in effects.freed if block.recorded]
        self._pools_with_pending_frees |= {block.pool for block in recorded}
        self._pools_with_pending_frees -= before.mem_pools - self._mem_pools()  # a MemPool waits as it goes
        if isinstance(step, EmptyCache) and model.capture is None:
            self._free_pending = False
        self._free_pending |= bool(recorded)
        if model.capture:
            self._free_deferred_by_capture |= any(
                each.recorded & {*model.capture.streams} for each in recorded
            )
        else:
            self._free_deferred_by_capture = False

    def _follow_max_split(self, effects: Effects, before: _Before) -> None:
        self._note("oom_after_lowering_max_split", before.may_run_out and self._lowered_max_split)
        if self.options["expandable_segments"] is False or "pluggable" in self._model.pool_kinds.values():
            rounded = Settings(False, roundup_power2_divisions=2).footprint  # the most that rounding adds
            sizes = (rounded(block.size) for block in effects.allocated)
            self._largest_classic_block = max([self._largest_classic_block, *sizes])
        if limit := (effects.options or {}).get("max_split_size_mb"):
            self._lowered_max_split |= self._largest_classic_block >= limit * MIB

    def _follow_pools(self, step: AllocatorStep, effects: Effects, before: _Before) -> None:
        model, failure = self._model, step.failure if isinstance(step, Capture) else None
        abandons = isinstance(step, EndCapture) and step.abandon
        self._note(
            "drops_graph_in_capture", before.capturing and (len(model.graphs) < before.graphs or abandons)
        )
        self._pool_of_each_block += [block.pool for block in effects.allocated]
        self._note("oom_in_a_pool", before.may_run_out and any(block.pool for block in effects.allocated))
        self._note("oom_in_capture", before.may_run_out and model.capture)
        if isinstance(step, Capture | BeginCapture):  # the generator's two blocks go to the thread's pool
            self._pools_with_capture_state.update(model.entered[step.thread][-1:])
            self._pool_of_each_block += [*self._pools_with_capture_state] * 2
            self._captured_mem_pools |= {self._pool_named_by(step)} - {None}
        if not (model.graphs or model.capture):
            self._pools_with_capture_state.clear()
        with_blocks = {*self._pools_with_capture_state, *(block.pool for block in model.blocks.values())}
        gone = before.open_pools - model.open_pools()
        may_have_lent = self._could_run_out and any(
            model.pool_kinds.get(each) == "use_on_oom" for each in gone
        )
        outlived = self._any_held_several_blocks(with_blocks - {None, *model.open_pools()})
        self._note("outlives_shared_pool", outlived or (may_have_lent and model.blocks))
        may_end_in_failure = isinstance(step, EndCapture) and before.capture_may_fail
        self._a_pool_has_gone |= bool(gone or (failure and step.pool_name is None) or may_end_in_failure)
        self._note(
            "releases_pool_beside_capture",
            before.beside_capture and before.releases and self._a_pool_has_gone,
        )
        self._note("invalid_capture", failure == "synchronize" or (model.capture and model.capture.disturbed))
        if before.mem_pools - self._mem_pools():
            self._note("drops_pool_beside_another", model.pools_in_use() or "invalid_capture" in self._found)
