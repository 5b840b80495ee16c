"""The shape of each kind of call, and how it is shown. The shapes of steps follow from their classes."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.host import Call
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free, Read, RecordStream
from gpucts_cases.allocator.steps.checkpoints import Checkpoint, Restore
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.base import setup_of
from gpucts_cases.allocator.steps.needs import IDLE_FUNCTIONS
from gpucts_cases.allocator.steps.peer import PassThroughPeer
from gpucts_cases.allocator.steps.process import Cap
from gpucts_cases.allocator.steps.transfers import TransferStep
from gpucts_cases.allocator.steps.workloads import WorkloadStep
from gpucts_cases.kits.segments import OPTION_KEYS, SETTINGS, settings_of
from gpucts_cases.kits.shapes import Keys, Positive, Whole, list_of, one_of, require, shape
from gpucts_cases.kits.steps.calls import require_allowed, shape_of_steps, show_steps
from gpucts_reference.allocator.model import Model
from gpucts_reference.allocator.transfers import Buffers
from gpucts_reference.allocator.workloads import Workload

PROGRAM_OPTIONS = {
    "crowded": "each memory limit made by filling the GPU",
    "untouched": "with one word of each block written, and none read",
    "other_card": "while another GPU is current",
    "exit": "then exit",
}
SEQUENCE_STEPS = [
    kind for kind in AllocatorStep.kinds.values() if kind not in (Checkpoint, Restore, PassThroughPeer)
]
_SOME_OPTIONS = shape({f"{key.rstrip('?')}?": kind for key, kind in OPTION_KEYS.items()})
_COUNT = Annotated[int, Meta(ge=1, le=10**6)]


def steps_of(call: Call) -> list[AllocatorStep]:
    return AllocatorStep.parse(call["steps"])


def _program(kinds: Iterable[type[AllocatorStep]], least: int = 1) -> Keys:
    return SETTINGS | {"steps": list_of(shape_of_steps(kinds, {"settings": _SOME_OPTIONS}), least)}


def check_sequence(call: Call) -> None:
    require_allowed(steps := steps_of(call), model := Model(), skipping=True)
    for step in steps:
        require(
            not (call.get("crowded") and isinstance(step, Cap) and step.limit),
            "a full GPU takes a cap as `spare`",
        )
        require(not (call.get("untouched") and isinstance(step, Read)), "an untouched block cannot be read")
    require(not (call.get("exit") and model.capture), "a capture must end before the process does")


def _check_all_can_run(call: Call) -> None:
    require_allowed(steps_of(call), Model())


def check_rounds(call: Call, may_keep: bool = True) -> None:
    require_allowed(steps := steps_of(call), model := Model())
    for step in steps:
        require(step.pool_name is None and not getattr(step, "raw", False), "rounds take plain requests only")
    require(any(isinstance(step, Allocate) for step in steps), "a round must allocate")
    emptied = not model.blocks and steps[-1] == EmptyCache(thread=steps[-1].thread)
    require(may_keep or emptied, "a round must free its blocks, and end with empty_cache")


def check_release(call: Call) -> None:
    check_rounds(call, may_keep=False)


def _check_transfers(call: Call) -> None:
    require_allowed(TransferStep.parse(call["steps"]), Buffers())


_SEQUENCE = {**_program(SEQUENCE_STEPS, 0), **{f"{name}?": bool for name in PROGRAM_OPTIONS}}
SEQUENCE = shape(_SEQUENCE | {"variable?": one_of(ALLOCATOR_VARIABLES)}, check_sequence)
REPEATS = shape({key: kind for key, kind in _SEQUENCE.items() if key != "exit?"}, check_sequence)
CHECKPOINTS = shape(_program([Allocate, Free, EmptyCache, Checkpoint, Restore]), _check_all_can_run)
PEER = shape(_program([Allocate, Free, EmptyCache, PassThroughPeer]), _check_all_can_run)
CYCLE = shape({**_program([Allocate, Free, RecordStream]), "rounds": Positive}, check_rounds)
RELEASE = shape({**_program([Allocate, Free, EmptyCache]), "rounds": Positive}, check_release)
_BACKEND = {"backend?": one_of(["cudaMallocAsync"])}
TRANSFERS = shape(
    SETTINGS | _BACKEND | {"steps": list_of(shape_of_steps(TransferStep.kinds.values()))}, _check_transfers
)


def _check_workload(call: Call) -> None:
    require_allowed(steps := WorkloadStep.parse(call["steps"]), Workload())
    for step in steps if "backend" in call else ():
        require(not step.needs_native_backend, f"{step.op} needs torch's own allocator")


_WORKLOAD_STEPS = list_of(shape_of_steps(WorkloadStep.kinds.values(), {"settings": _SOME_OPTIONS}))
WORKLOAD = shape(SETTINGS | _BACKEND | {"seed": Whole, "steps": _WORKLOAD_STEPS}, _check_workload)


def check_experiments(call: Call) -> None:
    require_allowed(Experiment.parse(call["steps"]), setup_of(call))


_EXPERIMENTS = list_of(shape_of_steps(Experiment.kinds.values(), {"settings": _SOME_OPTIONS}))
EXPERIMENTS = shape(SETTINGS | _BACKEND | {"steps": _EXPERIMENTS, "before_import?": bool}, check_experiments)
STREAMS = shape(SETTINGS)
FIRST_USE = shape(SETTINGS | {"functions": list_of(one_of(IDLE_FUNCTIONS)), "word": _COUNT})
_CHURN = {
    "threads": Literal[1, 2, 3, 4],
    "requests": _COUNT,
    "live": _COUNT,
    "seed": Whole,
    "largest": Annotated[int, Meta(ge=32)],
    "history?": Annotated[int, Meta(ge=16)],
    "unshared?": bool,
}


def _check_churn(call: Call) -> None:
    require(not {"history", "backend"} <= call.keys(), "that backend keeps no history")
    require(call.get("history", 0) <= call["requests"], "the requests must fill the history")


CHURN = shape(SETTINGS | _CHURN | _BACKEND, _check_churn)


def describe_program(call: Call, what: str = "steps") -> str:
    details = [str(settings_of(call)), *(text for name, text in PROGRAM_OPTIONS.items() if call.get(name))]
    if "variable" in call:
        details.append(f"in {call['variable']} alone")
    what = what.format(rounds=call.get("rounds"))
    return show_steps(f"allocator {what} with {', '.join(details)}", steps_of(call))


def describe_transfers(call: Call, what: str = "streams") -> str:
    title = f"allocator, copies on several {what} with {environment_of(call)}"
    return show_steps(title, TransferStep.parse(call["steps"]))


def describe_workload(call: Call) -> str:
    return show_steps(f"allocator, a workload with {environment_of(call)}", WorkloadStep.parse(call["steps"]))


def describe_experiments(call: Call) -> str:
    return show_steps(f"allocator, experiments with {environment_of(call)}", Experiment.parse(call["steps"]))


def describe_churn(call: Call) -> str:
    title = f"allocator, {call['threads']} threads at once with {environment_of(call)}"
    if call.get("unshared"):
        title += ", each block on one stream only"
    if "history" in call:
        title += f", and a history of {call['history']} entries"
    return title + "\neach makes {requests} requests of up to {largest} bytes, and keeps {live}".format(
        **call
    )


def environment_of(call: Call) -> str:
    text = str(settings_of(call))
    if "backend" in call:  # in the place of expandable_segments, which comes first
        return ",".join([f"backend:{call['backend']}", *text.split(",")[1:]])
    return f"backend:native,{text}" if call.get("before_import") else text
