"""The vocabulary of the allocator's known defects."""

from collections import Counter
from dataclasses import replace
from typing import Any

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.allocator.worker.transfer_lines import Lines
from gpucts_cases.kits.segments import settings_of
from gpucts_reference.allocator import MIB, Block, Model, Settings, Step, rounds
from gpucts_reference.interval import Interval

_OF_SEQUENCES = {
    "unmaps_busy_from_afar": "memory goes under the default stream's work, while another card is current",
    "expandable": "expandable segments are on, or are switched on",
    "invalid_capture": "the sequence synchronizes inside a capture, or another thread disturbs a global one",
    "uses_pool": "the sequence uses a MemPool",
    "outlives_shared_pool": "a block outlives a private pool that has held another block",
    "empties_under_pending_free": "the cache is emptied beside a pool in use, and a gone one awaits a free",
    "nests_pools": "a thread that is in a pool enters another, or captures",
    "reenters_pool": "the sequence enters a pool that a thread or a capture is in",
    "recaptures_pool": "begin_capture names a MemPool whose earlier graphs are gone, or may have failed",
    "drops_pool_beside_another": "a MemPool goes while another is entered, or a capture is open or invalid",
    "frees_beside_capture": "a thread frees a block that is recorded on a stream which another is capturing",
    "unpins_beside_capture": "likewise a pinned block that has been copied on such a stream",
    "releases_beside_capture": "a thread takes a step that may give memory back while another is capturing",
    "releases_pool_beside_capture": "so it does after a private pool has gone",
    "drains_beside_global_capture": "so it does beside a global capture, while a free awaits other streams",
    "requests_beside_global_capture": "a thread makes a request beside one, while such a free is pending",
    "meets_deferred_free": "a thread asks or releases after a capture freed a block that its streams use",
    "short_after_lowering_max_split": "a shortage follows after that option was set below a classic block",
    "short_in_a_pool": "a request goes to any private pool, under a cap or a refusal",
    "short_in_a_graphs_pool": "a request goes to the pool of a graph, under a cap or a refusal",
    "short_beside_a_lender": "a request may run short outside pools while a use_on_oom pool is entered",
    "short_after_a_lender": "a request may run short outside pools after a use_on_oom pool has gone",
    "short_in_capture": "a request is made during a capture, under a cap or a refusal",
    "drops_graph_in_capture": "a graph goes while a capture is open, its own or another's",
    "abandons_capture": "the sequence resets a graph whose capture has not ended",
}
FACTS = {
    "max_split_size_mb": Fact(float, "that option, where it is set"),
    "garbage_collection_threshold": Fact(float, "likewise"),
    "spans_max_split": Fact(bool, "a cycle's large blocks, in whole chunks, add up to max_split_size_mb"),
    "just_under_max_split": Fact(bool, "a cycle frees a block less than 2 MiB under that option"),
    **{name: Fact(bool, meaning) for name, meaning in _OF_SEQUENCES.items()},
    "fills_card": Fact(bool, "each cap is made by filling the card"),
    "records_other_default_stream": Fact(bool, "a default stream's buffer is recorded on another card's"),
    "async_records": Fact(bool, "with backend:cudaMallocAsync, a block is recorded on another stream"),
    "restores_after_request": Fact(bool, "a request lies between a checkpoint and its restoring"),
    "refused_function": Fact(str, "the driver's function that the sequence has refused last"),
    "refused_with": Fact(float, "the number of that error; 2 is out of memory"),
    "op": Fact(str, "the step after which something is wrong"),
    "pool_entered": Fact(bool, "during that step, some thread is inside use_mem_pool"),
    "frees_pending": Fact(bool, "before that step, a freed block awaited its streams"),
    "unmapped": Fact(bool, "that step unmapped a chunk"),
    "capturing": Fact(bool, "after that step, a capture is under way"),
    "beside_capture": Fact(bool, "another thread than that capture's took the step"),
    "holds_recorded": Fact(bool, "a live block is recorded on another stream, or pinned and has been copied"),
    "stranded": Fact(
        Interval, "what a cycle may reserve, plus the free blocks that max_split_size_mb strands"
    ),
    "no_reuse": Fact(Interval, "at most what a cycle would reserve if no block were ever reused"),
}


def option_facts(call: Call) -> dict[str, Any]:
    settings = settings_of(call)
    options = {
        name: getattr(settings, name) for name in ("max_split_size_mb", "garbage_collection_threshold")
    }
    return {"expandable": settings.expandable_segments, **options}


def _mem_pools(model: Model) -> set[int]:
    return {*model.pools.values(), *model.entered_pools()}


class Tracker:
    """As if every request were granted, and as if any could go to a pool that serves shortages."""

    def __init__(self, call: Call) -> None:
        self._model, self._found = Model(), Counter(expandable=int(call["settings"]["expandable_segments"]))
        self._pools: list[int | None] = []
        self._torchs_own, self._captured = set[int | None](), set[int | None]()
        self._with_pending_frees = set[int | None]()
        self._refusal, self._options = dict[str, Any](), dict(call["settings"])
        self._busy = self._pending = self._deferred = self._lowered = False
        self._largest_classic = 0
        self._elsewhere, self._exits = call.get("other_card", False), call.get("exit", False)
        for step in call["steps"]:
            self.take(step)

    def take(self, step: Step) -> None:
        model, found = self._model, self._found
        op, pool = step["op"], model.pools.get(step.get("pool", -1))
        open_before, failure, mem_pools = model.open_pools(), step.get("failure"), _mem_pools(model)
        found["reenters_pool"] += pool in model.pools_in_use() and op != "drop_pool"
        bereft = found["invalid_capture"] or all(graph.pool != pool for graph in model.graphs.values())
        found["recaptures_pool"] += op == "begin_capture" and pool in self._captured and bool(bereft)
        enters = op in ("capture", "begin_capture", "enter_pool") or (
            op == "allocate" and step.get("pool") is not None
        )
        found["nests_pools"] += enters and bool(model.entered[step.get("thread", 0)])
        short = op == "allocate" and (model.limit is not None or model.refusal is not None)
        releases = short or op in ("empty_cache", "drop_pool", "leave_pool")
        beside = model.capture and step.get("thread", 0) != model.capture.step.get("thread", 0)
        if model.capture and beside:
            block = model.blocks.get(step["block"]) if op == "free" else None
            block = model.pinned.get(step["pinned"]) if op == "unpin" else block
            found[f"{op}s_beside_capture"] += bool(
                block and block.recorded & {*model.capture.step["streams"]}
            )
            found["releases_beside_capture"] += releases
            found["meets_deferred_free"] += self._deferred and (releases or op == "allocate")
            if self._pending and model.capture.step["mode"] == "global":
                found["drains_beside_global_capture"] += releases
                found["requests_beside_global_capture"] += op == "allocate"
        routed = {pool, *model.entered[step.get("thread", 0)]}
        shared = short and any(graph.pool in routed for graph in model.graphs.values())
        found["short_in_a_graphs_pool"] += shared
        lender = any(model.kinds.get(each) == "use_on_oom" for each in model.entered_pools())
        found["short_beside_a_lender"] += short and lender and routed == {None}
        lenders = {each for each in model.kinds if model.kinds[each] == "use_on_oom"}
        found["short_after_a_lender"] += bool(short and lenders - open_before and routed == {None})
        found["abandons_capture"] += bool(step.get("abandon") and model.capture)
        graphs, in_capture = len(model.graphs), model.capture is not None
        found["unmaps_busy_from_afar"] += (
            self._busy and op in ("empty_cache", "drop_pool") and self._elsewhere
        )
        freed = model.blocks.get(step["block"]) if op == "free_busy" else None
        self._busy = op.endswith("_busy") and (
            self._busy or bool(freed and freed.stream == step["stream"] == 0)
        )
        may_fail = op == "end_capture" and bool(model.capture and model.capture.disturbed)
        if op in ("empty_cache", "capture") and model.is_possible(step):  # torch.cuda.graph empties it too
            self._empty_cache()
        effects = model.apply(step)
        found["drops_graph_in_capture"] += in_capture and (
            len(model.graphs) < graphs or step.get("abandon", False)
        )
        self._with_pending_frees |= {block.pool for block in effects.freed if block.recorded}
        self._with_pending_frees -= mem_pools - _mem_pools(model)  # a MemPool waits for its own as it goes
        self._pending &= op != "empty_cache" or model.capture is not None
        self._pending |= any(block.recorded for block in effects.freed)
        capturing = {*model.capture.step["streams"]} if model.capture else set()
        self._deferred = bool(capturing) and (
            self._deferred or any(block.recorded & capturing for block in effects.freed)
        )
        found["short_after_lowering_max_split"] += short and self._lowered
        self._follow_max_split(step, effects.allocated)
        self._pools += [block.pool for block in effects.allocated]
        found["short_in_a_pool"] += short and any(block.pool for block in effects.allocated)
        if op in ("capture", "begin_capture"):  # torch's own two blocks go to the thread's pool
            self._torchs_own |= {*model.entered[step.get("thread", 0)][-1:]}
            self._pools += [*self._torchs_own] * 2
            self._captured |= {model.pools.get(step.get("pool", -1))} - {None}
        self._torchs_own = self._torchs_own if model.graphs or model.capture else set()
        inhabited = {*self._torchs_own, *(block.pool for block in model.blocks.values())}
        closed = inhabited - {None, *model.open_pools()}
        gone = open_before - model.open_pools()
        lent = any(model.kinds.get(each) == "use_on_oom" for each in gone) and found["short"] and model.blocks
        found["pools gone"] += len(gone) + (bool(failure) and step.get("pool") is None) + may_fail
        found["releases_pool_beside_capture"] += bool(beside and releases and found["pools gone"])
        found["outlives_shared_pool"] += any(self._pools.count(each) > 1 for each in closed) or bool(lent)
        found["invalid_capture"] += failure == "synchronize" or bool(
            model.capture and model.capture.disturbed
        )
        gone_in_use = mem_pools - _mem_pools(model) and (model.pools_in_use() or found["invalid_capture"])
        found["drops_pool_beside_another"] += bool(gone_in_use)
        found["short_in_capture"] += short and model.capture is not None
        self._options |= step.get("settings", {})
        found["uses_pool"] += step.get("pool") is not None
        found["short"] += op in ("cap", "refuse")
        found["expandable"] += self._options["expandable_segments"]
        self._refusal = step if "function" in step else self._refusal

    def _empty_cache(self) -> None:
        """torch first waits for the pending frees, unless a pool is in use."""
        if not self._model.pools_in_use():
            self._with_pending_frees.clear()
        closed = self._with_pending_frees - {None, *self._model.open_pools()}
        self._found["empties_under_pending_free"] += any(self._pools.count(each) > 1 for each in closed)

    def _follow_max_split(self, step: Step, allocated: list[Block]) -> None:
        if self._options["expandable_segments"] is False or "pluggable" in self._model.kinds.values():
            rounded = Settings(False, roundup_power2_divisions=2).footprint  # the most that rounding adds
            self._largest_classic = max([self._largest_classic, *(rounded(each.size) for each in allocated)])
        if limit := step.get("settings", {}).get("max_split_size_mb"):
            self._lowered |= self._largest_classic >= limit * MIB

    def facts(self) -> Facts:
        model, found = self._model, {name: bool(self._found[name]) for name in _OF_SEQUENCES}
        found["drops_pool_beside_another"] |= bool(
            (found["invalid_capture"] and _mem_pools(model))
            or (self._exits and model.entered_pools() - {*model.pools.values()})
        )
        refused = {
            "refused_function": self._refusal.get("function"),
            "refused_with": self._refusal.get("error"),
        }
        return option_facts({"settings": self._options}) | refused | found

    def risks(self) -> set[str]:
        """The things that it has done for which regions have a word."""
        facts = self.facts()
        return {name for name in _OF_SEQUENCES if facts[name]} - {"expandable", "uses_pool"}


def sequence_facts(call: Call) -> Facts:
    return {**Tracker(call).facts(), "fills_card": call.get("crowded", False)}


def transfer_facts(call: Call) -> Facts:
    lines, names = Lines(call["steps"], {}), ("unmaps_busy_from_afar", "records_other_default_stream")
    records = any(".record_stream(" in line for line in lines.lines)
    found = {name: getattr(lines, name) for name in names} | {"async_records": "backend" in call and records}
    return option_facts(call) | found


def churn_facts(call: Call) -> Facts:
    return option_facts(call) | {"async_records": "backend" in call and not call.get("unshared")}


def checkpoint_facts(call: Call) -> Facts:
    requests, taken_after, late = 0, dict[int, int](), False
    for step in call["steps"]:
        requests += step["op"] == "allocate"
        if "checkpoint" in step:
            late |= taken_after.setdefault(step["checkpoint"], requests) < requests
    return option_facts(call) | {"restores_after_request": late}


def cycle_facts(call: Call) -> Facts:
    settings = settings_of(call)
    large = [entry for entry in call["cycle"] if settings.is_large(entry["size"])]
    classic = replace(settings, expandable_segments=False)
    return option_facts(call) | {
        "spans_max_split": rounds.cycle_footprint(settings, large) >= settings.oversize,
        "just_under_max_split": rounds.stranded_per_round(classic, large) > 0,
    }
