"""The step in which a second GPU uses a block."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_cases.allocator.steps.base import AllocatorStep, LiveBlock
from gpucts_cases.kits.steps.lines import for_the_checks, within
from gpucts_reference.allocator.model import Effects, Model

_BUSY_CYCLES = 40_000_000


@dataclass(frozen=True, kw_only=True)
class PassThroughPeer(AllocatorStep):
    """A second GPU copies a pattern into a block and back, behind slow work. Then the cache is emptied."""

    feature = "peer access"

    block: LiveBlock
    free: bool = False
    """The block is freed while those copies are still queued."""

    def apply(self, model: Model) -> Effects:
        block = model.blocks.pop(self.block) if self.free else model.blocks[self.block]
        block.pattern = model.number
        return Effects(passed_through_peer=block, empties_cache=True, may_release=True)

    def code(self, model: Model) -> Iterator[str]:
        block, size = f"blocks[{self.block}]", model.blocks[self.block].size
        on_the_peer = [
            f'source, echo = (torch.zeros({size}, dtype=torch.uint8, device="cuda") for _ in range(2))',
            f"write(kernels, source, {model.number + 1})",
            f"keep_busy({_BUSY_CYCLES})",
        ]
        yield from within(["torch.cuda.device(peer)"], on_the_peer)
        yield f"echo.copy_({block}.copy_(source))"
        yield for_the_checks(f"results.peer_view = view_from_peer(driver_of(host), {block}, source)")
        if self.free:
            yield f"del {block}"
        yield "torch.cuda.empty_cache()"
        yield "results.copy = stretches(echo)"
