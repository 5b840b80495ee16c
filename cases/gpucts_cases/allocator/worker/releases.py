"""Measures what the process and the GPU hold while blocks are live, and after they are released."""

from collections.abc import Callable

import torch

from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, DEVICE_MEMORY, FDS, process_counters
from gpucts_cases.kits.worker.gpu import gpu_counter
from gpucts_cases.kits.worker.leaks import gives_back

BESIDE_A_LIVE_BLOCK = 200 << 20
fd_counts: list[list[int]] = []
"""For each round: at its start, and each time that it turns from allocating to freeing."""


def count_fds() -> int:
    return process_counters()[FDS]


def resources_in_use(whole_gpus: bool = False) -> dict[str, int]:
    """An expandable segment reserves more than a whole GPU of address space, and a thread's heap far less."""
    levels = process_counters() | gpu_counter()
    if whole_gpus:
        levels[ADDRESS_SPACE] -= levels[ADDRESS_SPACE] % torch.cuda.get_device_properties("cuda").total_memory
    return levels


def returns_beside_a_live_block() -> bool:
    """An expandable segment then keeps its address range, which it does in no round."""
    live = torch.ones(2**21, dtype=torch.uint8, device="cuda")

    def fill_the_cache() -> Callable[[], None]:
        live.new_empty(BESIDE_A_LIVE_BLOCK)[-1:].fill_(1)
        torch.cuda.synchronize()
        return torch.cuda.empty_cache

    return gives_back(fill_the_cache, lambda: gpu_counter()[DEVICE_MEMORY], BESIDE_A_LIVE_BLOCK // 2)
