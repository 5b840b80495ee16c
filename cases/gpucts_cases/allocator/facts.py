"""What the regions of the allocator's known defects can ask about a call."""

from dataclasses import replace
from typing import Any

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.allocator.calls import steps_of
from gpucts_cases.allocator.steps.blocks import Allocate
from gpucts_cases.allocator.steps.checkpoints import Checkpoint, Restore
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.functions import PlaceAlike, Share, UsePool
from gpucts_cases.allocator.steps.experiments.history import ChangeHistoryLimit
from gpucts_cases.allocator.steps.experiments.options import ChangeOptions, ExceedFraction
from gpucts_cases.allocator.steps.transfers import TransferStep
from gpucts_cases.allocator.steps.workloads import WorkloadStep
from gpucts_cases.allocator.triggers import TRIGGERS, Tracker
from gpucts_cases.kits.segments import settings_of
from gpucts_cases.kits.steps.step import runnable
from gpucts_reference.allocator import rounds
from gpucts_reference.allocator.model import Model
from gpucts_reference.allocator.transfers import Buffers
from gpucts_reference.allocator.workloads import Workload
from gpucts_reference.interval import Interval

_OF_WORKLOADS = {
    "checkpoints_under_history": "non-reentrant checkpointing runs while the history has the context all",
    "fails_to_resize": "a tensor's resize_, or an operator's resizing of its out=, runs out of memory",
    "replays_a_graph": "a workload replays a graph",
    "frees_unreplayed_output": "a workload frees the output of a graph that has never been replayed",
    "forks_a_capture": "a workload's capture frees tensors that two of its streams have used",
    "overtakes_a_capture": "a workload goes on without waiting for the stream of a capture",
    "lowers_history_limit": "a history that may be full is given a lower limit",
    "compiles": "a workload uses torch.compile",
}
FACTS = {
    **{name: Fact(bool, meaning) for name, meaning in _OF_WORKLOADS.items()},
    "async_backend": Fact(
        bool, "a workload or an experiment runs with backend:cudaMallocAsync", {True: "malloc-async"}
    ),
    "exceeds_fraction": Fact(bool, "an experiment asks for more than per_process_memory_fraction allows"),
    "shares": Fact(bool, "an experiment asks for an IPC handle of virtual or stream-ordered memory"),
    "reverses_addresses": Fact(bool, "an experiment compares pools whose segments lie in opposite orders"),
    "max_split_size_mb": Fact(float, "that option, where it is set"),
    "garbage_collection_threshold": Fact(float, "likewise"),
    "pinned_max_round_threshold_mb": Fact(float, "likewise"),
    "reuses_in_captures": Fact(bool, "graph_capture_record_stream_reuse is on, or is switched on"),
    "spans_max_split": Fact(bool, "a cycle's large blocks, in whole chunks, add up to max_split_size_mb"),
    "just_under_max_split": Fact(bool, "a cycle frees a block less than 2 MiB under that option"),
    **{name: Fact(bool, meaning) for name, meaning in TRIGGERS.items()},
    "fills_gpu": Fact(bool, "each memory limit is made by filling the GPU"),
    "records_other_default_stream": Fact(bool, "a default stream's buffer is recorded on another GPU's"),
    "async_records": Fact(bool, "with backend:cudaMallocAsync, a block is recorded on another stream"),
    "restores_after_request": Fact(bool, "a request lies between a checkpoint and its restoring"),
    "refused_function": Fact(str, "the driver's function into which the program has last injected an error"),
    "refused_with": Fact(float, "the number of that error; 2 is out of memory"),
    "op": Fact(str, "the step after which something is wrong"),
    "pool_entered": Fact(bool, "during that step, some thread is inside use_mem_pool", {True: "pools"}),
    "frees_pending": Fact(bool, "before that step, a freed block awaited its streams"),
    "unmapped": Fact(bool, "that step unmapped a chunk"),
    "capturing": Fact(bool, "after that step, a capture is under way", {True: "graphs"}),
    "beside_capture": Fact(bool, "another thread than that capture's took the step", {True: "threads"}),
    "holds_recorded": Fact(bool, "a live block is recorded on another stream, or pinned and has been copied"),
    "stranded": Fact(
        Interval, "what a cycle may reserve, plus the free blocks that max_split_size_mb strands"
    ),
    "no_reuse": Fact(Interval, "at most what a cycle would reserve if no block were ever reused"),
}


def option_facts(call: Call) -> dict[str, Any]:
    settings = settings_of(call)
    options = {
        name: getattr(settings, name)
        for name in ("max_split_size_mb", "garbage_collection_threshold", "pinned_max_round_threshold_mb")
    }
    reuses = bool(settings.graph_capture_record_stream_reuse)
    return {"expandable": settings.expandable_segments, "reuses_in_captures": reuses, **options}


def sequence_facts(call: Call) -> Facts:
    tracker = Tracker(call)
    found, injection = tracker.found(), tracker.last_injection
    return {
        **option_facts({"settings": tracker.options}),
        **{name: name in found for name in TRIGGERS},
        "refused_function": injection.function,
        "refused_with": injection.error if injection.function else None,
        "fills_gpu": call.get("crowded", False),
    }


def transfer_facts(call: Call) -> Facts:
    runnable(TransferStep.parse(call["steps"]), model := Buffers())
    return option_facts(call) | {
        "unmaps_in_use_from_other_gpu": model.unmaps_in_use_from_other_gpu,
        "records_other_default_stream": model.records_other_default_stream,
        "async_records": "backend" in call and model.records_a_stream,
    }


def workload_facts(call: Call) -> Facts:
    runnable(WorkloadStep.parse(call["steps"]), model := Workload())
    if model.graphs.keys() - model.replayed:  # in the cleanup
        model.situations.add("frees_unreplayed_output")
    found = {name: name in model.situations for name in (*_OF_WORKLOADS, "invalid_capture")}
    return option_facts(call) | found | {"async_backend": "backend" in call}


def experiment_facts(call: Call) -> Facts:
    steps = Experiment.parse(call["steps"])
    options = [call["settings"], *(step.settings for step in steps if isinstance(step, ChangeOptions))]
    return option_facts(call) | {
        "async_backend": "backend" in call,
        "reverses_addresses": any(
            isinstance(s, PlaceAlike) and s.against == "reversed addresses" for s in steps
        ),
        "reuses_in_captures": any(each.get("graph_capture_record_stream_reuse") for each in options),
        "exceeds_fraction": any(isinstance(step, ExceedFraction) for step in steps),
        "lowers_history_limit": any(isinstance(s, ChangeHistoryLimit) and s.second < s.first for s in steps),
        "shares": any(isinstance(step, Share) for step in steps),
        "uses_pool": any(isinstance(step, UsePool) for step in steps),
    }


def churn_facts(call: Call) -> Facts:
    return option_facts(call) | {"async_records": "backend" in call and not call.get("unshared")}


def checkpoint_facts(call: Call) -> Facts:
    requests, requests_before, late = 0, dict[int, int](), False
    for step in steps_of(call):
        requests += isinstance(step, Allocate)
        if isinstance(step, Checkpoint | Restore):
            late |= requests_before.setdefault(step.checkpoint, requests) < requests
    return option_facts(call) | {"restores_after_request": late}


def cycle_of(call: Call) -> rounds.Cycle:
    model = Model()
    passing = [block for step in steps_of(call) for block in step.take(model).freed]
    return rounds.Cycle(passing, kept=[*model.blocks.values()])


def cycle_facts(call: Call) -> Facts:
    settings, cycle = settings_of(call), cycle_of(call)
    large = [block for block in (*cycle.passing, *cycle.kept) if settings.is_large(block.size)]
    return option_facts(call) | {
        "spans_max_split": sum(settings.footprint(block.size) for block in large) >= settings.oversize,
        "just_under_max_split": rounds.stranded_per_round(replace(settings, expandable_segments=False), cycle)
        > 0,
    }
