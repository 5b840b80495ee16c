"""Simpler programs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.kits.shapes import without
from gpucts_cases.kits.steps.shrink import simpler_programs
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.vmm.calls import GRANULE, steps_of
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.contents import Transfer
from gpucts_cases.vmm.steps.ranges import AddressFree, Reserve
from gpucts_cases.vmm.steps.sharing import Close, Exit, Import, Send
from gpucts_reference.vmm.model import Model


def simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    steps = steps_of(call)
    if invalid := [step for step in steps if step.invalid]:  # each needs the state that the valid steps leave
        valid = steps[: -len(invalid)]
        if len(invalid) > 1:
            yield from (call | {"steps": to_data([*valid, step])} for step in invalid)
        return
    if "concurrent_threads" in call:
        yield without(call, "concurrent_threads")
    yield from simpler_programs(call, mismatch, VmmStep, Model, _rewrites)
    if call["least_chunk"] != GRANULE and "gauges" not in call:
        yield call | {"least_chunk": GRANULE}


def _rewrites(steps: list[VmmStep]) -> Iterator[list[VmmStep]]:
    """Changes that work only on all steps at once, or that save many tries."""
    yield _in_one_process(steps)
    yield [replace(step, thread=0) for step in steps]
    yield [replace(s, by="copy") if isinstance(s, Transfer) and not s.peer else s for s in steps]
    yield [*map(_with_one_chunk, steps)]


def _with_one_chunk(step: Any) -> Any:
    is_sized = hasattr(step, "chunks") and not isinstance(step, Reserve | AddressFree)
    return replace(step, chunks=1) if is_sized else step


def _in_one_process(steps: list[VmmStep]) -> list[VmmStep]:
    originals = {step.copy: step.fd for step in steps if isinstance(step, Send)}
    kept: list[VmmStep] = []
    for step in steps:
        if isinstance(step, Import) and step.fd in originals:
            kept.append(replace(step, process=0, fd=originals[step.fd]))
        elif not isinstance(step, Send | Exit) and not (isinstance(step, Close) and originals):
            kept.append(replace(step, process=0))
    return kept
