"""The vocabulary of the known defects of shared tensors."""

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_reference.interval import Interval

FACTS = {
    "expandable": Fact(bool, "expandable segments are on"),
    "op": Fact(str, "the step after which something is wrong"),
    "imported_before": Fact(bool, "that step shares a storage with a process that holds it already"),
    "receives_twice": Fact(bool, "one message is received by two readers, or twice by one"),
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
    }
