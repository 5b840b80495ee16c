"""The features that a program cannot run without."""

from collections.abc import Iterator

from gpucts.host import Call
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.transfers import New, TransferStep
from gpucts_cases.allocator.steps.workloads import FailCapture, WorkloadStep
from gpucts_cases.kits.worker.options import mode_of
from gpucts_reference.allocator.model import Model

_OF_OPTIONS = {"crowded": "exhaustion", "other_card": "second card", "exit": "orderly exits"}
_TOTALS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
IDLE_FUNCTIONS = {
    **dict.fromkeys(["empty_cache", "memory_stats", "memory_stats_as_nested_dict", *_TOTALS], "classic"),
    "get_allocator_backend": "classic",
    **dict.fromkeys(["host_memory_stats", "host_memory_stats_as_nested_dict"], "pinned statistics"),
    **{f"accelerator.{name}": "programs" for name in ("empty_cache", "memory_stats", *_TOTALS)},
}
"""Those that must not initialise the GPU, by default of torch.cuda, with the feature that each needs."""


def path_of(idle_function: str) -> str:
    """Within torch."""
    return idle_function if "." in idle_function else f"cuda.{idle_function}"


def program_needs(call: Call) -> Iterator[str]:
    yield from (feature for option, feature in _OF_OPTIONS.items() if call.get(option))
    if "variable" in call:
        yield call["variable"]
    model = Model()
    for step in AllocatorStep.parse(call["steps"]):
        yield from step.needs(call["settings"])
        step.take(model)
        if model.capture and model.capture.disturbed:
            yield "invalid captures"
    yield from (mode_of(call["settings"]), *call["settings"])


def transfer_needs(call: Call) -> Iterator[str]:
    if any(isinstance(step, New) and step.home == "peer" for step in TransferStep.parse(call["steps"])):
        yield "peer access"
    if "backend" in call:
        yield "async backend"
    yield from (mode_of(call["settings"]), *call["settings"])


def workload_needs(call: Call) -> Iterator[str]:
    yield from ("workloads", mode_of(call["settings"]), *call["settings"])
    if "backend" in call:
        yield "async backend"
    if FailCapture(invalid=True) in WorkloadStep.parse(call["steps"]):
        yield "invalid captures"


def experiment_needs(call: Call) -> Iterator[str]:
    yield from (mode_of(call["settings"]), *call["settings"])
    if "backend" in call:
        yield "async backend"
    for step in Experiment.parse(call["steps"]):
        yield from step.needs()
