"""Checkpoints of a pool, used as torch.compile's graph trees use them.

The steps become lines of Python, which the worker runs and a script prints. They hold only checked numbers.
"""

from typing import Any

OPENING = """\
pool, card, live, saved = torch.cuda.MemPool(), torch.cuda.current_device(), {}, {}
def allocate(name, size):
    with torch.cuda.use_mem_pool(pool):
        live[name] = torch.empty(size, dtype=torch.uint8, device="cuda").untyped_storage()
def checkpoint():
    places = {name: (block.data_ptr(), block.device, block.nbytes()) for name, block in live.items()}
    return torch._C._cuda_getCheckpointState(card, pool.id), places
def restore(state, places):
    live.clear()
    live.update({name: torch._C._construct_storage_from_data_pointer(*at) for name, at in places.items()})
    torch._C._cuda_setCheckpointPoolState(card, state, [], [block._cdata for block in live.values()])"""
_LINES = {
    "allocate": "allocate({block}, {size})",
    "free": "del live[{block}]",
    "checkpoint": "saved[{checkpoint}] = checkpoint()",
    "restore": "restore(*saved[{checkpoint}])",
    "empty_cache": "torch.cuda.empty_cache()",
}


def line_of(step: dict[str, Any]) -> str:
    return _LINES[step["op"]].format(**step)
