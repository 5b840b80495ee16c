"""A second GPU can use a block, which stays mapped until its queued copies are done."""

from collections.abc import Iterator

from gpucts_reference.allocator.contents import right_stretches
from gpucts_reference.allocator.model import Block
from gpucts_reference.allocator.observation import READ_WRITE, PeerObservation
from gpucts_reference.allocator.problems.blocks import OnAnotherGpu, PeerHasNoAccess, WrongCopyFromPeer
from gpucts_reference.problems import Problem


def check_pass_through(block: Block, seen: PeerObservation, expandable: bool) -> Iterator[Problem]:
    if expandable and seen.view.access != [READ_WRITE, READ_WRITE]:
        yield PeerHasNoAccess(flags=seen.view.access)
    if seen.copy != (expected := right_stretches(block.size, block.pattern or 0)):
        yield WrongCopyFromPeer(got=seen.copy, expected=expected)
    if not seen.view.on_own_gpus:
        yield OnAnotherGpu()
