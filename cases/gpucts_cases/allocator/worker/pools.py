"""Entering and leaving MemPools, their checkpoints, and their own snapshots."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch

pool_numbers: dict[tuple[int, int], int] = {}
"""For each pool's id, the number of the step that made it."""


def enter_pool(entered: list[Any], pool: Any, gpu: int) -> None:
    context = torch.cuda.use_mem_pool(pool, gpu)
    context.__enter__()
    entered.append((context, pool))


def leave_pool(entered: list[Any], error: type[Exception] | None = None) -> None:
    entered.pop()[0].__exit__(error, error and error(), None)


def take_checkpoint(gpu: int, pool: Any, live: dict[int, torch.Tensor]) -> tuple[Any, dict[int, Any]]:
    places = {name: (block.data_ptr(), block.device, len(block)) for name, block in live.items()}
    return torch._C._cuda_getCheckpointState(gpu, pool.id), places


def restore_checkpoint(gpu: int, state: Any, places: dict[int, Any]) -> dict[int, torch.Tensor]:
    storages = {name: torch._C._construct_storage_from_data_pointer(*place) for name, place in places.items()}
    torch._C._cuda_setCheckpointPoolState(gpu, state, [], [each._cdata for each in storages.values()])
    return {name: torch.empty(0, dtype=torch.uint8, device="cuda").set_(storages[name]) for name in storages}


def listed_segments(gpu: int, pools: Iterable[Any]) -> dict[int | None, list[int]]:
    """The addresses by memory_snapshot(), under None, and by each pool's snapshot(), under its number.

    These steal a reference to each part of their argument (see the known defect snapshot-steals-references).
    That can be made up for only while a pool's id is of the small integers that Python shares.
    """
    takers: list[tuple[int | None, Any, tuple[int, int]]] = [(None, torch.cuda.memory_snapshot, (0, 0))]
    takers += [(pool_numbers[pool.id], pool.snapshot, pool.id) for pool in pools if max(pool.id) <= 256]
    for part in (part for _, _, name in takers for part in (*name, True)):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(part))
    return {
        number: sorted(each["address"] for each in take() if each["device"] == gpu)
        for number, take, _ in takers
    }
