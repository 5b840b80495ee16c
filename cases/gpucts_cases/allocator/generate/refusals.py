"""A driver that says no: to the nth call of one function, once or from then on."""

from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.generate.fixed import EMPTY, allocate, on
from gpucts_cases.allocator.generate.programs import Programs
from gpucts_cases.allocator.generate.steps import Blocks
from gpucts_cases.allocator.worker.trap import REFUSABLE
from gpucts_cases.driver import INVALID_VALUE, OUT_OF_MEMORY
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.sequences import Moves
from gpucts_reference.allocator import LARGE_CHUNK, MIB, Step

FUNCTIONS = {name.removeprefix("cuMem").lower(): name for name in REFUSABLE}
_BY_CHUNK = ("cuMemCreate", "cuMemMap", "cuMemUnmap", "cuMemRelease")
_GROW_AND_SHRINK = [
    *(allocate(0, 21 * MIB), allocate(1, 1000), allocate(2, 22 * MIB), on(0, "free"), EMPTY),
    *(allocate(0, 3 * MIB, stream=1), on(2, "free"), EMPTY),
]
_PIN_AND_UNPIN: list[Step] = [
    *({"op": "pin", "pinned": name, "size": size} for name, size in enumerate([1000, MIB + 1])),
    {"op": "unpin_busy", "pinned": 0, "stream": 1, "copy": "upload"},
    {"op": "pin", "pinned": 2, "size": 3 * MIB},
    allocate(0, 1000),
]


class _Pinning(Programs):
    def possible_moves(self) -> Moves:
        on_pinned: Moves = [self.upload, self.unpin, self.unpin_busy]
        return [
            self.pin,
            self.pin,
            self.empty_host_cache,
            self.allocate,
            *on_pinned * bool(self.model.pinned),
        ]


def _most_calls(function: str, steps: list[Step]) -> int:
    sizes = [step["size"] for step in steps if "size" in step]
    return sum(-(-size // LARGE_CHUNK) for size in sizes) if function in _BY_CHUNK else len(sizes)


def _under_refusal(function: str, steps: list[Step], **plan: Any) -> Call:
    """Afterwards the driver relents, and the same requests must be granted."""
    names = {"allocate": "block", "pin": "pinned"}
    again = [step | {names[step["op"]]: 20 + n} for n, step in enumerate(steps) if step["op"] in names]
    settings = MODES["classic" if function.startswith("cuda") else "expandable"]
    return {
        "settings": settings,
        "steps": [{"op": "refuse", "function": function, **plan}, *steps, {"op": "refuse"}, *again],
    }


def every_refusal(function: str, thorough: bool) -> Iterator[Call]:
    """For every n. Unless `thorough`, the ways of refusing take turns."""
    ways = [{"error": e, "lasting": on} for on, e in product((False, True), (OUT_OF_MEMORY, INVALID_VALUE))]
    steps = _PIN_AND_UNPIN if function == "cudaHostAlloc" else _GROW_AND_SHRINK
    for nth in range(1, _most_calls(function, steps) + 1):
        for way in ways if thorough else [ways[nth % len(ways)]]:
            yield _under_refusal(function, steps, nth=nth, **way)


def any_refusal(function: str, seed: int) -> Call:
    pinning = _Pinning(seed, MODES["classic"], "pinned", (), tame=True)
    planner = pinning if function == "cudaHostAlloc" else Blocks(seed, MODES["classic"])
    draw, steps = Random(seed), planner.plan(14)["steps"]
    nth = draw.randint(1, max(1, _most_calls(function, steps) // 2))
    error = draw.choice([OUT_OF_MEMORY, INVALID_VALUE])
    return _under_refusal(function, steps, nth=nth, error=error, lasting=draw.random() < 0.5)
