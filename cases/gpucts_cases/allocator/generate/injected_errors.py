"""Programs in which the nth call of one driver function fails, once or from then on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from random import Random

from gpucts.host import Call
from gpucts_cases.allocator.generate.blocks import Blocks
from gpucts_cases.allocator.generate.programs import Programs
from gpucts_cases.allocator.generate.saved import EMPTY, Steps, allocate, free, program
from gpucts_cases.allocator.steps.blocks import Allocate
from gpucts_cases.allocator.steps.pinned import Pin, UnpinBusy
from gpucts_cases.allocator.steps.process import DRIVER_FUNCTIONS, DriverFunction, Refuse
from gpucts_cases.driver import INVALID_VALUE, OUT_OF_MEMORY
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.planner import Moves
from gpucts_reference.allocator import LARGE_CHUNK, MIB

FUNCTIONS = {name.removeprefix("cuMem").lower(): name for name in DRIVER_FUNCTIONS}
"""By their part in a case's id."""
_CALLED_FOR_EACH_CHUNK = ("cuMemCreate", "cuMemMap", "cuMemUnmap", "cuMemRelease")
_GROW_AND_SHRINK: Steps = [
    *(allocate(0, 21 * MIB), allocate(1, 1000), allocate(2, 22 * MIB), *free(0), EMPTY),
    *(allocate(0, 3 * MIB, stream=1), *free(2), EMPTY),
]
_PIN_AND_UNPIN: Steps = [
    *(Pin(pinned=0, size=1000), Pin(pinned=1, size=MIB + 1, after_writing=True)),
    *(UnpinBusy(pinned=0, stream=1, copy="upload"), Pin(pinned=2, size=3 * MIB), allocate(0, 1000)),
]


class _Pinning(Programs):
    def possible_moves(self) -> Moves:
        moves: Moves = [self.pin, self.pin, self.empty_host_cache, self.allocate]
        return [*moves, self.upload, self.unpin, self.unpin_busy] if self.model.pinned else moves


def mode_for(function: DriverFunction | None) -> str:
    """The kind of segment for which torch calls the function."""
    return "classic" if function in ("cudaMalloc", "cudaFree", "cudaHostAlloc") else "expandable"


def _most_calls(function: DriverFunction, steps: Steps) -> int:
    sizes = [step.bytes_requested for step in steps if step.bytes_requested]
    return (
        sum(-(-size // LARGE_CHUNK) for size in sizes) if function in _CALLED_FOR_EACH_CHUNK else len(sizes)
    )


def _under(injection: Refuse, steps: Steps) -> Call:
    """Afterwards the driver works again, and the same requests must be granted."""
    again: Steps = []
    for name, step in enumerate(steps, 20):
        if isinstance(step, Allocate):
            again.append(replace(step, block=name))
        elif isinstance(step, Pin):
            again.append(replace(step, pinned=name))
    return program(MODES[mode_for(injection.function)], [injection, *steps, Refuse(), *again])


def every_injected_error(function: DriverFunction, thorough: bool) -> Iterator[Call]:
    """For every n. Unless `thorough`, the ways of failing take turns."""
    ways = [*product((False, True), (OUT_OF_MEMORY, INVALID_VALUE))]
    steps = _PIN_AND_UNPIN if function == "cudaHostAlloc" else _GROW_AND_SHRINK
    for nth in range(1, _most_calls(function, steps) + 1):
        for lasting, error in ways if thorough else [ways[nth % len(ways)]]:
            yield _under(Refuse(function=function, nth=nth, error=error, lasting=lasting), steps)


def any_injected_error(function: DriverFunction, seed: int) -> Call:
    if function == "cudaHostAlloc":
        planner: Blocks = _Pinning(seed, MODES["classic"], "pinned", (), tame=True)
    else:
        planner = Blocks(seed, MODES["classic"])
    planner.plan(14)
    draw = Random(seed)
    nth = draw.randint(1, max(1, _most_calls(function, planner.steps) // 2))
    error = draw.choice([OUT_OF_MEMORY, INVALID_VALUE])
    return _under(Refuse(function=function, nth=nth, error=error, lasting=draw.random() < 0.5), planner.steps)
