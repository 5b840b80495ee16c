"""Where a series of requests is placed, in terms that two processes can compare."""

from random import Random

import torch

from gpucts.host import Host
from gpucts_cases.allocator.worker.mappings import driver_of
from gpucts_cases.allocator.worker.pluggable import CALLBACK, torch_allocator
from gpucts_cases.kits.worker.gpu import all_segments
from gpucts_cases.kits.worker.remote import Remote

Placement = tuple[int, int]
"""The segment, numbered in the order of first use, and the offset in it."""
_SLOT, _SLOTS = 2**28, 64


def placements(seed: int) -> list[Placement]:
    """Few sizes, so that free blocks often tie."""
    random, live, addresses = Random(seed), list[torch.Tensor](), []
    sizes = [random.choice([2**19, 2**20, 2**22, 12 << 20, 2**24]) for _ in range(2)]
    for _ in range(6):
        for _ in range(8 - len(live)):
            live.append(torch.empty(random.choice(sizes), dtype=torch.uint8, device="cuda"))
            addresses.append(live[-1].data_ptr())
        live = random.sample(live, 3)
    live.clear()
    starts = [segment["address"] for segment in all_segments()]
    homes = [max(start for start in starts if start <= address) for address in addresses]
    in_order = [*dict.fromkeys(homes)]
    return [(in_order.index(home), address - home) for home, address in zip(homes, addresses, strict=True)]


class OtherRank:
    def __init__(self, host: Host) -> None:
        torch.cuda.set_device(host.index)
        self.placements = placements


def placements_elsewhere(host: Host, seed: int) -> list[Placement]:
    other = Remote(host, OtherRank)
    try:
        return list(other.placements(seed))
    finally:
        other.kill()


def placements_in_a_pool(host: Host, seed: int, order: int) -> list[Placement]:
    """Its segments are addresses without memory, which nothing touches. With `order` -1 they descend."""
    driver = driver_of(host)
    arena = driver.reserve(_SLOT * _SLOTS)
    slots = iter(range(arena, arena + _SLOT * _SLOTS, _SLOT)[::order])
    allocate, free = CALLBACK(lambda *request: next(slots)), CALLBACK(lambda *segment: 0)
    allocator = torch_allocator(allocate, free)
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        found = placements(seed)
    del pool
    torch.cuda.empty_cache()
    driver.address_free(arena, _SLOT * _SLOTS)
    return found
