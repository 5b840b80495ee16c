"""Plans steps against the model: blocks on several streams, memory limits, pools and graphs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from gpucts.host import Call
from gpucts.subsystem import Support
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
from gpucts_cases.allocator.steps.graphs import BeginCapture, Capture, DropGraph, Replay
from gpucts_cases.allocator.steps.pools import DropPool, EnterPool, LeavePool, NewPool
from gpucts_cases.allocator.steps.process import Cap
from gpucts_cases.kits.segments import MAX_SPLIT_MB, MODES, any_size
from gpucts_cases.kits.steps.planner import Moves, StepPlanner
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import MIB, Settings
from gpucts_reference.allocator.model import Block, Model

OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "max_split": {"max_split_size_mb": MAX_SPLIT_MB},
    "roundup": {"roundup_power2_divisions": 4},
    "collecting": {"garbage_collection_threshold": 0.5},
    "combined": {
        "max_split_size_mb": 24,
        "max_non_split_rounding_mb": 32,
        "roundup_power2_divisions": 2,
        "garbage_collection_threshold": 0.7,
        "release_lock_on_cudamalloc": True,
    },
}

BUDGET = 3500 * MIB
"""Of all requests together, so that a program can share the GPU."""


def settings_for(support: Support, mode: str, options: str) -> dict[str, Any]:
    """Without the options that this torch lacks."""
    return MODES[mode] | {
        name: value for name, value in OPTIONS[options].items() if name not in support.cannot
    }


def without_pools(steps: list[AllocatorStep]) -> list[AllocatorStep]:
    """For a torch that has no MemPool."""
    return [
        replace(step, pool=None) if isinstance(step, Allocate | Capture | BeginCapture) else step
        for step in steps
        if not isinstance(step, NewPool | EnterPool | LeavePool | DropPool)
    ]


class Blocks(StepPlanner[AllocatorStep]):
    """Allocation and freeing on several streams."""

    most_blocks, largest = 10, 70 * MIB

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str] = ()) -> None:
        super().__init__(seed, settings)
        self.model, self.spent, self.lacking = Model(), 0, lacking

    def moves(self) -> Moves:
        moves: Moves = [self.allocate] * 10
        if self.model.blocks:
            moves += [*[self.free] * 6, self.touch, self.record_stream, self.free_busy, self.free_busy]
        return [*moves, self.empty_cache]

    def take(self, step: AllocatorStep) -> None:
        """Leaves out a step that is not allowed here, or that needs a feature which the device lacks."""
        for possible in without_pools([step]) if pools_for(self.settings) in self.lacking else [step]:
            if self.allows(possible):
                self.steps.append(possible)
                made = possible.take(self.model).allocated
                self.spent += sum(Settings(**self.settings).footprint(block.size) for block in made)

    def allows(self, step: AllocatorStep) -> bool:
        return not step.objection(self.model) and not any(
            need in self.lacking for need in step.needs(self.settings)
        )

    def size(self) -> int:
        return any_size(self.random, self.largest)

    def stream(self) -> int:
        return self.pick([0, 0, 0, 1, 1, 2])

    def some_block(self) -> int:
        return self.pick(self.model.blocks)

    def some_pool(self) -> int | None:
        return self.pick([None, None, None, None, 0, 1])

    def has_room(self) -> bool:
        return len(self.model.blocks) < self.most_blocks and self.spent < BUDGET

    def vacant_name(self) -> int:
        return min(set(range(self.most_blocks + 1)) - self.model.blocks.keys())

    def request(self, size: int, stream: int, pool: int | None) -> None:
        if self.has_room():
            self.take(Allocate(block=self.vacant_name(), size=size, stream=stream, pool=pool))

    def request_like(self, block: Block) -> None:
        """The request that the block would serve best."""
        pool = next((name for name, number in self.model.pools.items() if number == block.pool), None)
        self.request(block.size, block.stream, None if block.pool in self.model.entered_pools() else pool)

    def record(self, block: int, stream: int) -> None:
        self.take(RecordStream(block=block, stream=stream, through_view=self.other_spelling()))

    def free_under_work(self, block: int, stream: int) -> None:
        self.take(FreeBusy(block=block, stream=stream, through_view=self.other_spelling()))

    def record_graph(
        self,
        pool: int | None,
        failure: Literal["exception", "synchronize"] | None,
        pool_of: int | None = None,
    ) -> None:
        if self.has_room() and len(self.model.graphs) < 3:
            self.take(
                Capture(
                    graph=min({0, 1, 2} - self.model.graphs.keys()),
                    block=self.vacant_name(),
                    size=self.size(),
                    extra=self.pick([0, self.size()]),
                    stream=self.pick([1, 2]),
                    pool=pool,
                    pool_of=pool_of,
                    failure=failure,
                )
            )

    # Moves

    def allocate(self) -> None:
        self.request(self.size(), self.stream(), None)

    def free(self) -> None:
        self.take(Free(block=self.some_block()))
        if self.chance(0.3):
            self.empty_cache()

    def touch(self) -> None:
        kinds: list[type[Write | Read]] = [Write, Read]
        self.take(self.pick(kinds)(block=self.some_block()))

    def record_stream(self) -> None:
        self.record(self.some_block(), self.pick(range(3)))

    def free_busy(self) -> None:
        block = self.model.blocks[name := self.some_block()]
        self.free_under_work(name, self.pick([*range(3), *sorted(block.recorded) * 3]))
        if self.chance(0.7):
            if self.chance(0.5):
                self.request_like(block)
            else:
                self.empty_cache()

    def empty_cache(self) -> None:
        self.take(EmptyCache())


class Everything(Blocks):
    """Also memory limits, pools and graphs. Blocks are freed before their pool goes."""

    def moves(self) -> Moves:
        moves = [*super().moves(), self.under_a_limit, *[self.allocate_in_pool, self.capture] * 2]
        if self.model.graphs:
            moves += [self.replay, self.replay, self.drop_graph]
        if self.model.pools:
            moves.append(self.drop_pool)
        return moves

    def under_a_limit(self) -> None:
        """Some requests run out of memory, and later steps on their blocks are then skipped."""
        live = sum(block.size for block in self.model.blocks.values())
        self.take(Cap(limit=live + self.random.randint(24, 200) * MIB))
        for _ in range(self.pick([2, 4, 6])):
            if self.model.blocks and self.chance(0.3):
                self.take(Free(block=self.some_block()))
            else:
                self.request(self.size(), self.stream(), self.some_pool())
        self.take(Cap())

    def allocate_in_pool(self) -> None:
        self.request(self.size(), self.stream(), self.pick([0, 1]))

    def capture(self) -> None:
        if self.graphs_with_own_pools() and self.chance(0.4):
            self.capture_in_anothers_pool()
            if self.chance(0.5):  # and a third shares it through the second
                self.record_graph(None, None, pool_of=self.graphs_with_own_pools()[-1])
        else:
            self.record_graph(
                self.some_pool(), "exception" if self.pick([False, False, False, True]) else None
            )

    def graphs_with_own_pools(self) -> list[int]:
        return [
            name for name, each in self.model.graphs.items() if each.pool not in self.model.pools.values()
        ]

    def capture_in_anothers_pool(self) -> None:
        if names := self.graphs_with_own_pools():
            self.record_graph(None, None, pool_of=self.pick(names))

    def replay(self) -> None:
        self.take(Replay(graph=self.pick(self.model.graphs)))

    def drop_graph(self, **options: bool) -> None:
        name = self.pick(self.model.graphs)
        if (pool := self.model.graphs[name].pool) not in self.model.pools.values():
            self.free_blocks_in(pool)
        with self.perhaps_between_empty_caches():
            self.take(DropGraph(graph=name, **options))

    def drop_pool(self) -> None:
        name = self.pick(self.model.pools)
        self.free_blocks_in(self.model.pools[name])
        with self.perhaps_between_empty_caches():
            self.take(DropPool(pool=name))

    @contextmanager
    def perhaps_between_empty_caches(self) -> Iterator[None]:
        """The second then has nothing to release but what the steps between have let go of."""
        if around := self.chance(0.4):
            self.empty_cache()
        yield
        if around:
            self.empty_cache()

    def free_blocks_in(self, pool: int) -> None:
        for name in [name for name, block in self.model.blocks.items() if block.pool == pool]:
            self.take(Free(block=name))


class Outliving(Everything):
    """Blocks stay when their pool or graph goes."""

    def free_blocks_in(self, pool: int) -> None:
        pass


class InvalidCaptures(Blocks):
    """The driver invalidates a capture that synchronizes."""

    def moves(self) -> Moves:
        return [*[self.invalid_capture] * 3, *super().moves()]

    def invalid_capture(self) -> None:
        self.record_graph(None, "synchronize")

    def plan(self, length: int) -> Call:
        super().plan(length // 2)
        self.invalid_capture()
        return super().plan(length)
