"""Worker side: choose the card, and see what kind of segments it gets."""

import torch

from gpucts.host import Call, Host, Observation, Unsupported
from gpucts_cases.allocator.findings import OBSTACLE


def select_card(call: Call, host: Host) -> None:
    if call["settings"]["expandable_segments"] and OBSTACLE in host.findings:
        raise Unsupported(host.findings[OBSTACLE])
    torch.cuda.set_device(host.index)
    torch.cuda.empty_cache()  # whatever this worker's last call left


def segment_kinds() -> list[bool]:
    return sorted({segment["is_expandable"] for segment in torch.cuda.memory_snapshot()})


def look_around(call: Call, host: Host) -> Observation:
    block = torch.empty(1, device=host.torch_device)
    return {
        "expandable": segment_kinds() == [True],
        "reachable_from": [
            other
            for other in range(torch.cuda.device_count())
            if other != block.device.index and torch.cuda.can_device_access_peer(other, host.index)
        ],
    }
