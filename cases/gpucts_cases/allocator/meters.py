"""Worker side: what this process holds, measured outside torch's bookkeeping."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch


def held() -> dict[str, int]:
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[0])
    return {"fds": len(os.listdir("/proc/self/fd")), "address space": pages * os.sysconf("SC_PAGE_SIZE")}


def card_losses(one_round: Callable[[], Any], rounds: int) -> list[list[int]]:
    """How far the card's free memory fell in each round, and then in an equally long rest.

    Other tenants of the card move both figures alike; a leak moves only the first.
    """
    one_round()  # the first loads code and starts processes, which is slow and is no leak
    losses = []
    for _ in range(rounds - 1):
        before, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        one_round()
        after = torch.cuda.mem_get_info()[0]
        time.sleep(time.perf_counter() - start)
        losses.append([before - after, after - torch.cuda.mem_get_info()[0]])
    return losses
