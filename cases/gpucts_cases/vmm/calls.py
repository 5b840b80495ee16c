"""The shape of each kind of call, and how it is shown. The shapes of steps follow from their classes."""

from typing import Annotated, Literal

from msgspec import Meta

from gpucts.host import Call
from gpucts_cases.kits.shapes import list_of, one_of, require, shape, without
from gpucts_cases.kits.steps.calls import require_allowed, shape_of_steps, show_steps
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, DEVICE_MEMORY, FDS
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.sharing import Exit
from gpucts_reference.vmm.contract import Kind, Violation
from gpucts_reference.vmm.model import Model

GRANULE, TORCH_CHUNK = 1, 2**21
"""Least sizes of a chunk. The worker rounds them up to the granularity."""

_SHOWN_STEPS = 40
_COUNT = Annotated[int, Meta(ge=0, le=2**24)]


def steps_of(call: Call) -> list[VmmStep]:
    return VmmStep.parse(call["steps"])


def invalid_steps_of(call: Call) -> list[tuple[VmmStep, Violation]]:
    """Returns each invalid step, with what cuda.h says against it."""
    model, found = Model(), []
    for step in steps_of(call):
        if step.invalid and (violation := step.violation(model)):
            found.append((step, violation))
        step.take(model)
    return found


def _check_sequence(call: Call) -> None:
    require_allowed(steps := steps_of(call), Model())
    require(not any(step.invalid for step in steps), "a sequence takes no invalid steps")
    alone = not any(step.process or step.controls_second_process for step in steps)
    require(alone or "concurrent_threads" not in call, "only the steps of one process can run concurrently")


def _check_leaks(call: Call) -> None:
    require_allowed(steps := steps_of(call), Model())
    marks = [step.invalid for step in steps]
    require(marks == sorted(marks), "the invalid steps must come last")
    for step, violation in invalid_steps_of(call):
        require(violation.kind is Kind.MISUSE, f"{step} is not a misuse")


def _check_outside_contract(call: Call) -> None:
    require_allowed(steps := steps_of(call), Model())
    places = [place for place, step in enumerate(steps) if step.invalid]
    ends_right = places == [len(steps) - 2] and isinstance(steps[-1], Exit)
    require(ends_right, "it must end with its one invalid step, and then exit")
    ((step, violation),) = invalid_steps_of(call)
    if violation.kind is Kind.FORBIDDEN:
        controls = [without(each.to_data(), "pattern") for each in steps]
        require(
            without(step.to_data(), "pattern", "invalid") in controls,
            "a forbidden step needs a control: the same step, taken while it was allowed",
        )


_PROGRAM = {
    "least_chunk": Annotated[int, Meta(ge=1, le=2**26)],
    "steps": list_of(shape_of_steps(VmmStep.kinds.values()), 0),
    "first_fd?": Annotated[int, Meta(ge=0, le=2**17)],
}
_LEAK_OPTIONS = {
    "gauges": list_of(one_of([FDS, ADDRESS_SPACE, DEVICE_MEMORY])),
    "rounds?": _COUNT,
    "keeps_reservations?": bool,
}
SEQUENCE_CALL = shape(_PROGRAM | {"reuse?": _COUNT, "concurrent_threads?": Literal[1, 2, 3]}, _check_sequence)
LEAKS_CALL = shape(_PROGRAM | _LEAK_OPTIONS, _check_leaks)
OUTSIDE_CONTRACT_CALL = shape(_PROGRAM, _check_outside_contract)


def describe(call: Call) -> str:
    details = [f"vmm, {len(call['steps'])} steps"]
    if "gauges" in call:
        details.append(f"repeated to see a leak of {' or '.join(call['gauges'])}")
    if "reuse" in call:
        details.append(f"repeated {call['reuse']} times in the address space it frees")
    if call.get("keeps_reservations"):
        details.append("while every range stays reserved")
    if "first_fd" in call:
        details.append(f"with descriptors from {call['first_fd']} up")
    if "concurrent_threads" in call:
        details.append(f"while {call['concurrent_threads']} other threads repeat them")
    chunk = "one granule" if call["least_chunk"] == GRANULE else f"at least {call['least_chunk']} bytes"
    return show_steps(f"{', '.join(details)}; a chunk is {chunk}", steps_of(call), _SHOWN_STEPS)
