"""The steps of a program on torch's allocator. Their lines may use every name in worker/helpers.py.

A step's class registers itself, so a new module must be imported here.
"""

from gpucts_cases.allocator.steps import (
    blocks,
    checkpoints,
    graphs,
    interchange,
    peer,
    pinned,
    pools,
    process,
)
from gpucts_cases.allocator.steps.base import AllocatorStep

__all__ = [
    "AllocatorStep",
    "blocks",
    "checkpoints",
    "graphs",
    "interchange",
    "peer",
    "pinned",
    "pools",
    "process",
]
