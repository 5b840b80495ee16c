"""The shape of each kind of call, and how it is shown. The shapes of steps follow from their classes."""

from collections.abc import Iterable

from gpucts.host import Call
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.steps.messages import Export, Receive, Share
from gpucts_cases.ipc.steps.processes import Collect
from gpucts_cases.ipc.steps.tensors import Allocate, Drop
from gpucts_cases.kits.segments import SETTINGS, settings_of
from gpucts_cases.kits.shapes import Keys, Positive, list_of, require, shape
from gpucts_cases.kits.steps.calls import require_allowed, shape_of_steps, show_steps
from gpucts_reference.ipc.model import Model

PROGRAM_OPTIONS = {
    "side_streams": "on side streams",
    "receiving_streams": "receiving, and sending events, on other streams",
    "resizing_storages": "resizing storages in place of freeing them",
    "dropping_threads": "dropping on other threads",
    "messaging_threads": "sending and receiving on other threads",
    "high_descriptors": "with descriptors from 1,100 up",
    "other_card": "sending and receiving while another GPU is current",
}
"""The keys of a call that set the model's `Options`, each with the words that show it."""
REPEATED_STEPS = (Allocate, Export, Share, Receive, Drop, Collect)
"""The others write, or may leave memory behind for good."""


def steps_of(call: Call) -> list[IpcStep]:
    return IpcStep.parse(call["steps"])


def final_model(call: Call) -> Model:
    """The model after the call's steps. Raises ValueError if one of them is not possible."""
    require_allowed(steps_of(call), model := Model())
    return model


def _check_sequence(call: Call) -> None:
    final_model(call)


def check_rounds(call: Call) -> None:
    model = final_model(call)
    owners = {memory.owner for memory in model.memories}
    require(len(owners) == 1 and sorted(model.running) == [0, 1], "process 0 or 1 must share with the other")
    shared = [view.memory for view in model.views.values() if not view.is_own]
    require(shared == model.memories, "each tensor must be shared once, in order")


def _program(kinds: Iterable[type[IpcStep]], least: int = 1) -> Keys:
    options = {f"{name}?": bool for name in PROGRAM_OPTIONS}
    return SETTINGS | options | {"steps": list_of(shape_of_steps(kinds), least)}


SEQUENCE = shape(_program(IpcStep.kinds.values(), 0), _check_sequence)
REPEATS = shape({**_program(REPEATED_STEPS), "rounds": Positive}, _check_sequence)
ROUNDS = shape({**_program([Allocate, Share]), "rounds": Positive, "whole_card": bool}, check_rounds)


def describe_program(call: Call) -> str:
    details = [str(settings_of(call)), *(text for name, text in PROGRAM_OPTIONS.items() if call.get(name))]
    what = f"steps, for at least {call['rounds']} rounds," if "rounds" in call else "steps"
    return show_steps(f"ipc {what} with {', '.join(details)}", steps_of(call))
