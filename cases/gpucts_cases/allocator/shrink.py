"""Simpler calls of each kind."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.allocator.calls import check_experiments, check_release, check_rounds, check_sequence
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.base import setup_of
from gpucts_cases.allocator.steps.experiments.options import ChangeOptions
from gpucts_cases.allocator.steps.transfers import TransferStep
from gpucts_cases.allocator.steps.workloads import WorkloadStep
from gpucts_cases.allocator.triggers import Tracker
from gpucts_cases.kits.shrinking import shorter, with_plain_value
from gpucts_cases.kits.steps.shrink import simpler_programs
from gpucts_reference.allocator.model import Model
from gpucts_reference.allocator.transfers import Buffers
from gpucts_reference.allocator.workloads import Workload


def _without_writes(steps: list[AllocatorStep]) -> list[list[AllocatorStep]]:
    return [[replace(step, unwritten=True) if isinstance(step, Allocate) else step for step in steps]]


def simpler_steps(
    call: Call, mismatch: Mismatch, check: Callable[[Call], None] = lambda call: None
) -> Iterator[Call]:
    """`check` raises ValueError for a program that its property cannot take."""
    yield from with_plain_value(call, {"exit": False, "crowded": False, "other_card": False})
    for other in simpler_programs(call, mismatch, AllocatorStep, Model, _without_writes):
        with suppress(ValueError):
            check(other)
            yield other
    yield from _with_fewer_options(call)


def _with_fewer_options(call: Call) -> Iterator[Call]:
    for name in sorted(call["settings"].keys() - {"expandable_segments"}):
        yield call | {"settings": {key: value for key, value in call["settings"].items() if key != name}}


def simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    return simpler_steps(call, mismatch, check_sequence)


def simpler_repeats(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """None that could leak by a known defect instead."""
    return (other for other in simpler_sequences(call, mismatch) if not Tracker(other).triggers())


def simpler_cycles(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    return simpler_steps(call, mismatch, check_rounds)


def simpler_releases(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    return simpler_steps(call, mismatch, check_release)


def simpler_transfers(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    return simpler_programs(call, mismatch, TransferStep, Buffers)


def simpler_workloads(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    return simpler_programs(call, mismatch, WorkloadStep, Workload)


def _last_alone(steps: list[Experiment]) -> list[list[Experiment]]:
    """Experiments seldom depend on one another, except through the options."""
    return [[*(step for step in steps[:-1] if isinstance(step, ChangeOptions)), steps[-1]]]


def simpler_experiments(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from with_plain_value(call, {"before_import": False})
    yield from simpler_programs(call, mismatch, Experiment, lambda: setup_of(call), _last_alone)
    for other in _with_fewer_options(call):
        with suppress(ValueError):
            check_experiments(other)
            yield other


def simpler_churns(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    least = {"threads": 1, "requests": call.get("history", 1), "live": 1}
    return (call | {key: call[key] // 2} for key in least if call[key] // 2 >= least[key])


simpler_first_uses = shorter("functions", lambda name: ())
