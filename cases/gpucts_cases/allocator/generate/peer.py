"""Programs in which a second GPU uses blocks that were mapped before it was let in, and after."""

from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from gpucts.host import Call
from gpucts_cases.allocator.generate.saved import EMPTY, Steps, free, program
from gpucts_cases.allocator.steps.blocks import Allocate
from gpucts_cases.allocator.steps.peer import PassThroughPeer
from gpucts_cases.kits.segments import sizes
from gpucts_reference.allocator import MIB

Blocks = Sequence[Mapping[str, Any]]
"""Each has a "size", and says whether to "keep" it."""


def peer_program(settings: dict[str, Any], before: Blocks, blocks: Blocks) -> Call:
    """Of the blocks `before` the first access, those that are not kept leave holes."""
    steps: Steps = [
        Allocate(block=name, size=each["size"], unwritten=True) for name, each in enumerate(before)
    ]
    steps += [*free(*(name for name, each in enumerate(before) if not each["keep"])), EMPTY]
    steps += [PassThroughPeer(block=name) for name, each in enumerate(before) if each["keep"]]
    for name, each in enumerate(blocks, len(before)):
        steps.append(Allocate(block=name, size=each["size"], unwritten=True))
        steps.append(PassThroughPeer(block=name, free=not each["keep"]))
    return program(settings, steps)


def peer_programs(settings: dict[str, Any]) -> st.SearchStrategy[Call]:
    blocks = st.lists(st.fixed_dictionaries({"size": sizes, "keep": st.booleans()}), min_size=2, max_size=6)
    return st.builds(peer_program, st.just(settings), blocks, blocks)


def holes_and_regrowth(settings: dict[str, Any]) -> Call:
    holes = [
        {"size": size, "keep": keep} for size in (MIB, 41 * MIB) for keep in (True, False, False, False, True)
    ]
    regrowth = [
        {"size": size, "keep": keep} for size in (MIB, 11 * MIB) for keep in (True, True, False, False)
    ]
    return peer_program(settings, holes, regrowth)
