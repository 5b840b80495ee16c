"""The vocabulary of the known defects of shared tensors."""

from collections.abc import Iterable

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_reference.interval import Interval
from gpucts_reference.ipc import Model, Step

FACTS = {
    "expandable": Fact(bool, "expandable segments are on"),
    "op": Fact(str, "the step after which something is wrong"),
    "imported_before": Fact(bool, "that step shares a storage with a process that holds it already"),
    "receives_twice": Fact(bool, "one message is received by two readers, or twice by one"),
    "reopens_event": Fact(bool, "a process opens an event that another had opened before its orderly exit"),
    "repeats_steps": Fact(bool, "a whole sequence is repeated, round after round"),
    "share_of_exports": Fact(float, "what a round loses, as a share of the segments that it has exported"),
    "whole_card_each": Fact(Interval, "at most 9/8 of the card's memory in address space for each import"),
}


def call_facts(call: Call) -> Facts:
    forwards = any(step["op"] == "forward" for step in call.get("steps", ()))
    repeats = "steps" in call and "rounds" in call
    return {
        "expandable": call["settings"]["expandable_segments"],
        "receives_twice": forwards,
        "repeats_steps": repeats,
        "reopens_event": lambda: _reopens_event(call.get("steps", ())),
    }


def _reopens_event(steps: Iterable[Step]) -> bool:
    """Each process has one event at a time, so an event goes by its owner's number."""
    model, opened, closed_once = Model(), set[tuple[int | None, int | None]](), set[int | None]()
    for step in steps:
        if step.get("new_events"):
            opened, closed_once = set(), set()
        if "signal" in step:
            waiter, writer = step["signal"], model.views[step["tensor"]].side
            owner, opener = (waiter, writer) if step.get("borrowed") else (writer, waiter)
            if owner in closed_once and (owner, opener) not in opened:
                return True
            opened.add((owner, opener))
        if step["op"] in ("exit", "kill"):
            closed_once |= {
                owner for owner, opener in opened if opener == step["side"] and step["op"] == "exit"
            }
            closed_once.discard(step["side"])
            opened = {pair for pair in opened if step["side"] not in pair}
        model.apply(step)
    return False
