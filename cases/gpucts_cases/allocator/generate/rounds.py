"""Programs that are repeated round after round: cycles of requests, and releases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hypothesis import strategies as st

from gpucts.host import Call
from gpucts_cases.allocator.generate.blocks import BUDGET
from gpucts_cases.allocator.generate.saved import Steps, free, program
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free, RecordStream
from gpucts_cases.kits.segments import MAX_SPLIT_MB, sizes
from gpucts_cases.kits.steps.threads import NEW_THREAD
from gpucts_reference.allocator import MIB, Settings


@dataclass(frozen=True)
class Request:
    size: int
    span: int | Literal["kept"]
    """How many later requests of the round the block lives to see."""
    stream: int = 0
    recorded: bool = False
    """On the other of streams 0 and 1."""


def cycle_steps(requests: Sequence[Request]) -> Steps:
    steps: Steps = []
    ends = {
        name: min(name + each.span, len(requests) - 1)
        for name, each in enumerate(requests)
        if each.span != "kept"
    }
    for name, request in enumerate(requests):
        steps.append(Allocate(block=name, size=request.size, stream=request.stream, unwritten=True))
        if request.recorded:
            steps.append(RecordStream(block=name, stream=1 - request.stream))
        steps += free(*(other for other in reversed(ends) if ends[other] == name))
    return steps


PLAIN_CYCLES = [
    cycle_steps(
        [Request(large, 2, 0, recorded), Request(large, 1, 0, recorded), Request(small, "kept", 0, recorded)]
    )
    for large, small, recorded in (
        (MIB // 2, 512, False),
        (15 * MIB, 3 * MIB, True),
        (40 * MIB, 2 * MIB, False),
        (MAX_SPLIT_MB * MIB - 512, 512, False),
    )
]


def cycles(settings: dict[str, Any]) -> st.SearchStrategy[Call]:
    """As many rounds as the budget allows, up to 40."""

    def requests(sizes: st.SearchStrategy[int], spans: st.SearchStrategy[Any]) -> st.SearchStrategy[Request]:
        rarely = st.sampled_from([0, 0, 0, 1])
        fields = st.fixed_dictionaries(
            {"size": sizes, "span": spans, "stream": rarely, "recorded": rarely.map(bool)}
        )
        return fields.map(lambda given: Request(**given))

    def call(cycle: list[Request]) -> Call:
        footprint = sum(Settings(**settings).footprint(each.size) for each in cycle)
        return program(settings, cycle_steps(cycle), rounds=min(40, BUDGET // footprint))

    passing = st.lists(requests(sizes, st.integers(0, 4)), min_size=1, max_size=4)
    kept_sizes = st.integers(1, 4 * MIB) | st.integers(MIB, 4 * MIB) | sizes
    kept = st.lists(requests(kept_sizes, st.just("kept")), max_size=2)
    return st.builds(list.__add__, passing, kept).flatmap(st.permutations).map(call)


def release_steps(sizes: Sequence[int], by_other_threads: bool = False) -> Steps:
    """On each of two streams, blocks are allocated and given back. Their makers may have ended by then."""
    maker, freer = (NEW_THREAD, 1) if by_other_threads else (0, 0)
    steps: Steps = []
    for stream in 0, 1:
        steps += [
            Allocate(block=name, size=size, stream=stream, thread=maker, ones=True, unwritten=True)
            for name, size in enumerate(sizes)
        ]
        steps += [
            *(Free(block=name, thread=freer) for name in reversed(range(len(sizes)))),
            EmptyCache(thread=freer),
        ]
    return steps
