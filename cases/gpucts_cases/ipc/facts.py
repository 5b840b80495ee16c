"""What the regions of known defects can ask about a program of shared tensors."""

from collections.abc import Iterable

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.ipc.calls import steps_of
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.steps.messages import Forward
from gpucts_reference.interval import Interval
from gpucts_reference.ipc.model import Model

FACTS = {
    "expandable": Fact(bool, "expandable segments are on"),
    "op": Fact(str, "the step after which something is wrong"),
    "imported_before": Fact(bool, "that step shares a storage with a process that already holds it"),
    "receives_twice": Fact(bool, "one message is received by two readers, or twice by one"),
    "reopens_event": Fact(bool, "a process opens an event that another had opened before its normal exit"),
    "repeats_steps": Fact(bool, "a whole generated sequence is repeated, round after round"),
    "share_of_exports": Fact(float, "what a round leaks, as a share of the segments that it has exported"),
    "whole_card_each": Fact(Interval, "at most 9/8 of the GPU's memory in address space for each import"),
}


def call_facts(call: Call, repeats_steps: bool = False) -> Facts:
    steps = steps_of(call)
    return {
        "expandable": call["settings"]["expandable_segments"],
        "receives_twice": any(isinstance(step, Forward) for step in steps),
        "repeats_steps": repeats_steps,
        "reopens_event": lambda: _reopens_event(steps),
    }


def _reopens_event(steps: Iterable[IpcStep]) -> bool:
    """Each process has one event at a time, so an event goes by its creator's number."""
    model, opened, closed_once = Model(), set[tuple[int, int]](), set[int]()
    for effects in (step.take(model) for step in steps):
        if effects.drops_events:
            opened, closed_once = set(), set()
        if effects.event:
            if effects.event[0] in closed_once and effects.event not in opened:
                return True
            opened.add(effects.event)
        if effects.ended is not None:
            closed_once |= {creator for creator, opener in opened if opener == effects.exit_status_from}
            closed_once.discard(effects.ended)
            opened = {pair for pair in opened if effects.ended not in pair}
    return False
