"""Programs that are the same in every run. Between them they reach every basic coverage goal."""

from dataclasses import replace
from typing import Any, Literal

from gpucts.host import Call
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import (
    Allocate,
    EmptyCache,
    Free,
    FreeBusy,
    Read,
    RecordStream,
    Write,
)
from gpucts_cases.allocator.steps.graphs import Capture, DropGraph, Replay
from gpucts_cases.allocator.steps.pools import DropPool
from gpucts_cases.allocator.steps.process import Cap
from gpucts_cases.kits.segments import BOUNDARIES
from gpucts_cases.kits.steps.step import to_data
from gpucts_reference.allocator import MIB

Steps = list[AllocatorStep]
EMPTY = EmptyCache()


def program(settings: dict[str, Any], steps: Steps, **options: Any) -> Call:
    return {"settings": settings, "steps": to_data(steps), **options}


def allocate(block: int, size: int, stream: int = 0, pool: int | None = None) -> Allocate:
    return Allocate(block=block, size=size, stream=stream, pool=pool)


def free(*blocks: int) -> Steps:
    return [Free(block=block) for block in blocks]


def capture(
    graph: int,
    block: int,
    size: int,
    pool: int | None = None,
    failure: Literal["exception", "synchronize"] | None = None,
) -> Capture:
    return Capture(graph=graph, block=block, size=size, extra=512, pool=pool, failure=failure)


def _boundaries() -> Steps:
    steps: Steps = []
    for edge in BOUNDARIES:
        steps += [*(allocate(block, edge + block - 1) for block in range(3)), *free(1, 0, 2)]
    return steps


def _holes(chunk: int, size: int) -> Steps:
    count = 4 * chunk // size + 1
    return [
        *(allocate(block, size) for block in range(count)),
        *(*free(*range(1, count - 1)), EMPTY),
        *(allocate(1, size), allocate(2, size), allocate(3, size), Read(block=2), Write(block=0)),
        *(*free(0, 1), EMPTY),
    ]


def _queued_work(size: int, stream: int) -> Steps:
    busy = FreeBusy(block=0, stream=stream)
    return [
        *(allocate(0, size), busy, allocate(1, size), replace(busy, block=1), EMPTY),
        *(
            allocate(0, size, 1),
            RecordStream(block=0, stream=2),
            *free(0),
            allocate(0, size, 1),
            *free(0),
            EMPTY,
        ),
    ]


_LIMIT: Steps = [
    *(Cap(limit=110 * MIB), allocate(0, 60 * MIB), allocate(1, 60 * MIB), allocate(2, 2 * MIB, 1), *free(0)),
    *(allocate(3, 60 * MIB, 2), allocate(4, 60 * MIB, pool=0), Cap(), allocate(5, 60 * MIB)),
]

_POOLS: Steps = [
    *(allocate(0, 30 * MIB, pool=0), allocate(1, 100, pool=0), *free(0), EMPTY, allocate(0, 30 * MIB)),
    *(capture(0, 2, 22 * MIB), capture(1, 3, 1001, pool=1), capture(2, 4, 1001, pool=1), EMPTY),
    *(allocate(5, 22 * MIB, 1), *(Replay(graph=graph) for graph in (0, 2, 1))),
    *(DropGraph(graph=1), EMPTY, Replay(graph=2)),
    *(*free(2), DropGraph(graph=0), *free(1), DropPool(pool=0), EMPTY),
    *(capture(0, 2, 3 * MIB, failure="exception"), allocate(2, 3 * MIB, 1), EMPTY),
]

SEQUENCES: dict[str, Steps] = {
    "boundaries": _boundaries(),
    "large holes": _holes(20 * MIB, 17 * MIB + 3),
    "small holes": _holes(2 * MIB, MIB - 512),
    "queued work": [
        step for size in (4096, 25 * MIB) for stream in (0, 1) for step in _queued_work(size, stream)
    ],
    "cap": _LIMIT,
    "pools and graphs": _POOLS,
}

OUTLIVING: Steps = [allocate(0, 30 * MIB, pool=0), DropPool(pool=0), EMPTY, Read(block=0), *free(0), EMPTY]

INVALID_CAPTURE: Steps = [
    *(allocate(0, 30 * MIB), *free(0), EMPTY),
    *(allocate(0, 3 * MIB), capture(0, 1, 3 * MIB, failure="synchronize"), allocate(1, 3 * MIB, 1)),
    *(*free(0), EMPTY),
]

BEYOND_32_BITS: Steps = [
    *(allocate(0, 2**31 + 512), allocate(1, 2**32 + 9), allocate(2, 3 * MIB), *free(1), EMPTY),
    *(allocate(1, 2**31 - 1), Read(block=2), FreeBusy(block=0, stream=1), EMPTY),
]
UNTOUCHED_BEYOND_32_BITS: Steps = [
    *(allocate(0, 2**32 + 21 * MIB), *free(0), allocate(0, 2**31 + 9), allocate(1, 2**31 + 512)),
    *(allocate(2, 3 * MIB), *free(0), EMPTY, Cap(spare=2**30), allocate(0, 1 + 2**30 + 40 * MIB)),
]
