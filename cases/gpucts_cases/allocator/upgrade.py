"""Reads the allocator's calls and known defects from files of version 1."""

from typing import Any

from gpucts.host import Call
from gpucts.upgrades import Upgrade
from gpucts_cases.allocator.generate.peer import peer_program
from gpucts_cases.allocator.generate.rounds import Request, cycle_steps, release_steps
from gpucts_cases.kits.steps.step import to_data

_FACTS = {
    "unmaps_busy_from_afar": "unmaps_in_use_from_other_gpu",
    "short_after_lowering_max_split": "oom_after_lowering_max_split",
    "short_in_a_pool": "oom_in_a_pool",
    "short_in_a_graphs_pool": "oom_in_a_graphs_pool",
    "short_beside_a_lender": "oom_beside_use_on_oom_pool",
    "short_after_a_lender": "oom_after_use_on_oom_pool",
    "short_in_capture": "oom_in_capture",
    "fills_card": "fills_gpu",
}
_PHRASES = {
    "bytes is refused, although": "bytes runs out of memory, although",
    "the cap was enforced by": "the memory limit was enforced by",
    "the cap reads as": "the memory limit reads as",
    "under a cap of": "under a memory limit of",
    "beyond the cap,": "beyond the memory limit,",
    "a refusal ended in": "an injected driver error ended in",
    "another card or stream is left current (the card)": "another GPU is left current",
    "another card or stream is left current (the stream)": "another stream is left current",
    "another card's statistics": "another GPU's statistics",
    "lies on another card": "lies on another GPU",
    "gives the card nothing back": "gives the GPU nothing back",
    "a hole, but the driver has a mapping there, with flags 3": "freed, but the driver still has it",
    "do not fill it": "do not tile the segment",
    "bytes are allocated and reserved, not": ".all.current is",
    "bytes are allocated and reserved": "bytes allocated and reserved",
    "has a block of": "takes",
}


def _upgrade_call(property_name: str, call: Call) -> Call:
    match property_name:
        case "sequence" | "faulting_sequence" | "repeats":
            return call | {"steps": _with_spellings(call["steps"])}
        case "checkpoints":
            in_the_pool = {"pool": 0, "unwritten": True}
            return call | {"steps": [s | in_the_pool if s["op"] == "allocate" else s for s in call["steps"]]}
        case "transfers" | "transfer_repeats":
            return call | {"steps": [*map(_transfer_step, call["steps"])]}
        case "peer":
            return _without(call, "before", "blocks") | peer_program(
                call["settings"], call.get("before", ()), call["blocks"]
            )
        case "cycle":
            steps = cycle_steps([Request(**entry) for entry in call["cycle"]])
            return _without(call, "cycle") | {"steps": to_data(steps)}
        case "release":
            steps = release_steps(call["sizes"], by_other_threads=bool(call.get("thread")))
            return _without(call, "sizes", "thread") | {"steps": to_data(steps)}
    return call


def _with_spellings(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An odd size used to choose the second of two APIs."""
    sizes, upgraded = {}, []
    for step in steps:
        field, size = None, step.get("size", 0)
        if step["op"] in ("allocate", "capture"):
            sizes[step["block"]] = size
            field = "stream_as_int" if step.get("raw") else None
        elif step["op"] in ("record_stream", "free_busy"):
            field, size = "through_view", sizes.get(step["block"], 0)
        elif step["op"] == "pin":
            field = "after_writing"
        upgraded.append(step | {field: True} if field and size % 2 else step)
    return upgraded


def _transfer_step(step: dict[str, Any]) -> dict[str, Any]:
    """A delay could be given as true or false."""
    delays = {key: int(step[key]) for key in ("late", "slow") if isinstance(step.get(key), bool)}
    return _without(step, "afar") | delays | ({"target_stream": step["afar"]} if "afar" in step else {})


def _without(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


UPGRADE = Upgrade(_upgrade_call, _FACTS, _PHRASES)
