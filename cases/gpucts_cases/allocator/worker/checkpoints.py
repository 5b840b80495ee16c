"""Runs the lines of a sequence with checkpoints. No block is written or read."""

from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.checkpoint_lines import OPENING, line_of
from gpucts_cases.kits.worker.card import all_segments, segment_kinds, select_card


def branch(call: Call, host: Host) -> Observation:
    host.need("programs")
    select_card(call, host)
    host.retire()  # unless all goes well
    names: dict[str, Any] = {"torch": torch}
    exec(OPENING, names)
    seen = []
    for step in call["steps"]:
        exec(line_of(step), names)
        segments = [each for each in all_segments() if each["device"] == host.index]
        seen.append(
            {
                "live": [[block.data_ptr(), block.nbytes()] for block in names["live"].values()],
                "segments": [
                    [each["address"], each["total_size"], [[b["size"], b["state"]] for b in each["blocks"]]]
                    for each in segments
                ],
                "totals": [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()],
            }
        )
    kinds = segment_kinds()
    names["live"].clear()  # before their pool
    names.clear()
    torch.cuda.empty_cache()
    left = [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
    host.retired = any(left)
    return {"steps": seen, "expandable": kinds, "left": left}
