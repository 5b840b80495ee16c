"""Checkpoints of a MemPool, used as torch.compile's CUDA graph trees use them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from gpucts_cases.allocator.steps.base import AllocatorStep, Name
from gpucts_cases.allocator.steps.pools import LivePool
from gpucts_cases.kits.steps.step import Creates, Uses
from gpucts_reference.allocator.model import Effects, Model


@dataclass(frozen=True, kw_only=True)
class Checkpoint(AllocatorStep):
    """Saves which blocks of a MemPool are live."""

    checkpoint: Annotated[Name, Creates("checkpoints")]
    pool: LivePool = 0

    def apply(self, model: Model) -> Effects:
        pool = model.pools[self.pool]
        model.checkpoints[self.checkpoint] = (
            pool,
            {name: model.blocks[name] for name in _blocks_in(model, pool)},
        )
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        live = f"{{name: blocks[name] for name in {_blocks_in(model, model.pools[self.pool])}}}"
        yield f"checkpoints[{self.checkpoint}] = take_checkpoint(gpu, pools[{self.pool}], {live})"


@dataclass(frozen=True, kw_only=True)
class Restore(AllocatorStep):
    """Frees the blocks of a checkpoint's pool, and brings back those that were live in the checkpoint."""

    checkpoint: Annotated[Name, Uses("checkpoints")]

    def apply(self, model: Model) -> Effects:
        pool, saved = model.checkpoints[self.checkpoint]
        freed = [model.blocks.pop(name) for name in _blocks_in(model, pool)]
        for block in saved.values():
            block.pattern = None  # later blocks may have lain there
        model.blocks |= saved
        return Effects(freed=freed)

    def code(self, model: Model) -> Iterator[str]:
        yield from (
            f"del blocks[{name}]" for name in _blocks_in(model, model.checkpoints[self.checkpoint][0])
        )
        yield f"blocks.update(restore_checkpoint(gpu, *checkpoints[{self.checkpoint}]))"


def _blocks_in(model: Model, pool: int) -> list[int]:
    return [name for name, block in model.blocks.items() if block.pool == pool]
