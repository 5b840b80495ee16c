"""Sequences that reach every named regime, whatever the seed, and the plainest cycles."""

from gpucts_cases.kits.segments import BOUNDARIES, MAX_SPLIT_MB
from gpucts_reference.allocator import MIB, Step

EMPTY: Step = {"op": "empty_cache"}


def allocate(block: int, size: int, stream: int = 0, pool: int | None = None) -> Step:
    return {"op": "allocate", "block": block, "size": size, "stream": stream, "pool": pool}


def on(block: int, op: str, **fields: int) -> Step:
    return {"op": op, "block": block, **fields}


def capture(graph: int, block: int, size: int, pool: int | None = None, failure: str | None = None) -> Step:
    recording = {"op": "capture", "graph": graph, "extra": 512, "failure": failure}
    return allocate(block, size, 1, pool) | recording


def _boundaries() -> list[Step]:
    steps = []
    for edge in BOUNDARIES:
        steps += [allocate(block, edge + block - 1) for block in range(3)]
        steps += [on(block, "free") for block in (1, 0, 2)]
    return steps


def _holes(chunk: int, size: int) -> list[Step]:
    count = 4 * chunk // size + 1
    return [
        *(allocate(block, size) for block in range(count)),
        *(on(block, "free") for block in range(1, count - 1)),
        *(EMPTY, allocate(1, size), allocate(2, size), allocate(3, size), on(2, "read"), on(0, "write")),
        *(on(0, "free"), on(1, "free"), EMPTY),
    ]


def _queued_work(size: int, stream: int) -> list[Step]:
    return [
        *(allocate(0, size), on(0, "free_busy", stream=stream), allocate(1, size)),
        *(on(1, "free_busy", stream=stream), EMPTY),
        *(allocate(0, size, 1), on(0, "record_stream", stream=2), on(0, "free"), allocate(0, size, 1)),
        *(on(0, "free"), EMPTY),
    ]


_CAP: list[Step] = [
    {"op": "cap", "limit": 110 * MIB},
    *(allocate(0, 60 * MIB), allocate(1, 60 * MIB), allocate(2, 2 * MIB, 1), on(0, "free")),
    *(allocate(3, 60 * MIB, 2), allocate(4, 60 * MIB, pool=0), {"op": "cap", "limit": None}),
    allocate(5, 60 * MIB),
]

_POOLS: list[Step] = [
    *(allocate(0, 30 * MIB, pool=0), allocate(1, 100, pool=0), on(0, "free"), EMPTY, allocate(0, 30 * MIB)),
    *(capture(0, 2, 22 * MIB), capture(1, 3, 1001, pool=1), capture(2, 4, 1001, pool=1), EMPTY),
    *(allocate(5, 22 * MIB, 1), *({"op": "replay", "graph": graph} for graph in (0, 2, 1))),
    *({"op": "drop_graph", "graph": 1}, EMPTY, {"op": "replay", "graph": 2}),
    *(on(2, "free"), {"op": "drop_graph", "graph": 0}, on(1, "free"), {"op": "drop_pool", "pool": 0}, EMPTY),
    *(capture(0, 2, 3 * MIB, failure="exception"), allocate(2, 3 * MIB, 1), EMPTY),
]

SEQUENCES: dict[str, list[Step]] = {
    "boundaries": _boundaries(),
    "large holes": _holes(20 * MIB, 17 * MIB + 3),
    "small holes": _holes(2 * MIB, MIB - 512),
    "queued work": [
        step for size in (4096, 25 * MIB) for stream in (0, 1) for step in _queued_work(size, stream)
    ],
    "cap": _CAP,
    "pools and graphs": _POOLS,
}

OUTLIVING: list[Step] = [
    *(allocate(0, 30 * MIB, pool=0), {"op": "drop_pool", "pool": 0}, EMPTY),
    *(on(0, "read"), on(0, "free"), EMPTY),
]

INVALID_CAPTURE: list[Step] = [
    *(allocate(0, 30 * MIB), on(0, "free"), EMPTY),
    *(allocate(0, 3 * MIB), capture(0, 1, 3 * MIB, failure="synchronize"), allocate(1, 3 * MIB, 1)),
    *(on(0, "free"), EMPTY),
]

CYCLES = [
    [
        {"size": size, "span": span, "stream": 0, "recorded": recorded}
        for size, span in ((big, 2), (big, 1), (small, "kept"))
    ]
    for big, small, recorded in (
        (MIB // 2, 512, False),
        (15 * MIB, 3 * MIB, True),
        (40 * MIB, 2 * MIB, False),
        (MAX_SPLIT_MB * MIB - 512, 512, False),
    )
]

BEYOND_32_BITS: list[Step] = [
    *(allocate(0, 2**31 + 512), allocate(1, 2**32 + 9), allocate(2, 3 * MIB), on(1, "free"), EMPTY),
    *(allocate(1, 2**31 - 1), on(2, "read"), on(0, "free_busy", stream=1), EMPTY),
]
UNTOUCHED_BEYOND_32_BITS: list[Step] = [
    *(allocate(0, 2**32 + 21 * MIB), on(0, "free"), allocate(0, 2**31 + 9), allocate(1, 2**31 + 512)),
    *(
        allocate(2, 3 * MIB),
        on(0, "free"),
        EMPTY,
        {"op": "cap", "spare": 2**30},
        allocate(0, 1 + 2**30 + 40 * MIB),
    ),
]
