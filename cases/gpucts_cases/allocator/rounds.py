"""Worker side: the same few steps, round after round."""

from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.card import segment_kinds, select_card
from gpucts_cases.allocator.meters import card_losses, held


def repeat_cycle(call: Call, host: Host) -> Observation:
    """Each entry of the cycle allocates a block that lives for `span` more entries, or is "kept"."""
    select_card(call, host)
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    kept, reserved = [], []
    for _ in range(call["rounds"]):
        passing: list[tuple[int, torch.Tensor]] = []
        for position, entry in enumerate(call["cycle"]):
            passing = [(last, block) for last, block in passing if last >= position]
            with torch.cuda.stream(streams[entry["stream"]]):
                block = torch.empty(entry["size"], dtype=torch.uint8, device="cuda")
            if entry["recorded"]:
                block.record_stream(streams[1 - entry["stream"]])
            if entry["span"] == "kept":
                kept.append(block)
            else:
                passing.append((position + entry["span"], block))
            del block
        passing.clear()
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    expandable = segment_kinds()
    kept.clear()
    torch.cuda.empty_cache()
    return {"reserved": reserved, "expandable": expandable}


def fill_and_release(call: Call, host: Host) -> Observation:
    """Each round allocates the blocks, on two streams in turn, and gives them back to the driver."""
    select_card(call, host)
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    rounds: list[dict[str, Any]] = []
    expandable = set()

    def one_round() -> None:
        before = held()
        with torch.cuda.stream(streams[len(rounds) % 2]):
            blocks = [torch.ones(size, dtype=torch.uint8, device="cuda") for size in call["sizes"]]
        holding = held()
        expandable.update(segment_kinds())
        blocks.clear()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        rounds.append({"before": before, "holding": holding, "after": held()})

    losses = card_losses(one_round, call["rounds"])
    return {"process": rounds, "card": losses, "expandable": sorted(expandable)}
