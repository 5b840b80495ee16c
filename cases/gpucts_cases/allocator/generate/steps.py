"""Plans steps against the model: blocks on several streams, caps, pools and graphs."""

from collections.abc import Collection
from typing import Any

from gpucts.host import Call
from gpucts.subsystem import Support
from gpucts_cases.kits.segments import MAX_SPLIT_MB, MODES, any_size
from gpucts_cases.kits.sequences import Moves, StepPlanner
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import MIB, Block, Model, Settings, Step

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
"""Of all requests together, so that a sequence can share the card."""


def settings_for(support: Support, mode: str, options: str) -> dict[str, Any]:
    """Without the options that this torch lacks."""
    return MODES[mode] | {
        name: value for name, value in OPTIONS[options].items() if name not in support.cannot
    }


def without_pools(steps: list[Step]) -> list[Step]:
    """For a torch that has no MemPool."""
    return [step | {"pool": None} if "pool" in step else step for step in steps if step["op"] != "drop_pool"]


class Blocks(StepPlanner):
    """Allocation and freeing on several streams."""

    most_blocks, largest = 10, 70 * MIB

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str] = ()) -> None:
        super().__init__(seed, settings)
        self.model, self.spent, self.lacking = Model(), 0, lacking

    def moves(self) -> Moves:
        on_blocks: Moves = [*[self.free] * 6, self.touch, self.record_stream, self.free_busy, self.free_busy]
        return [*[self.allocate] * 10, *on_blocks * bool(self.model.blocks), self.empty_cache]

    def take(self, op: str, **fields: Any) -> None:
        """Leaves out a step that the contract does not allow here."""
        step = {"op": op, **fields}
        if pools_for(self.settings) in self.lacking:
            if op.endswith("_pool"):
                return
            (step,) = without_pools([step])
        if self.allows(step):
            self.steps.append(step)
            made = self.model.apply(step).allocated
            self.spent += sum(Settings(**self.settings).footprint(block.size) for block in made)

    def allows(self, step: Step) -> bool:
        return not self.model.objection(step)

    def size(self) -> int:
        return any_size(self.random, self.largest)

    def stream(self) -> int:
        return self.pick([0, 0, 0, 1, 1, 2])

    def some_pool(self) -> int | None:
        return self.pick([None, None, None, None, 0, 1])

    def has_room(self) -> bool:
        return len(self.model.blocks) < self.most_blocks and self.spent < BUDGET

    def vacancy(self) -> int:
        return min(set(range(self.most_blocks + 1)) - self.model.blocks.keys())

    def request(self, size: int, stream: int, pool: int | None) -> None:
        if self.has_room():
            self.take("allocate", block=self.vacancy(), size=size, stream=stream, pool=pool)

    def allocate(self) -> None:
        self.request(self.size(), self.stream(), None)

    def free(self) -> None:
        self.take("free", block=self.pick(self.model.blocks))
        if self.chance(0.3):
            self.empty_cache()

    def touch(self) -> None:
        self.take(self.pick(["write", "read"]), block=self.pick(self.model.blocks))

    def record_stream(self) -> None:
        self.take("record_stream", block=self.pick(self.model.blocks), stream=self.pick(range(3)))

    def free_busy(self) -> None:
        block = self.model.blocks[name := self.pick(self.model.blocks)]
        self.take("free_busy", block=name, stream=self.pick([*range(3), *sorted(block.recorded) * 3]))
        if self.chance(0.7):
            self.request_like(block) if self.chance(0.5) else self.empty_cache()

    def request_like(self, block: Block) -> None:
        """The request that the block would serve best."""
        pool = next((name for name, number in self.model.pools.items() if number == block.pool), None)
        self.request(block.size, block.stream, None if block.pool in self.model.entered_pools() else pool)

    def empty_cache(self) -> None:
        self.take("empty_cache")

    def record_graph(self, pool: int | None, failure: str | None, **more: int) -> None:
        if self.has_room() and len(self.model.graphs) < 3:
            names = {"graph": min({0, 1, 2} - self.model.graphs.keys()), "block": self.vacancy()}
            amounts = {"size": self.size(), "extra": self.pick([0, self.size()])}
            self.take(
                "capture", **names, **amounts, stream=self.pick([1, 2]), pool=pool, failure=failure, **more
            )


class Everything(Blocks):
    """Also caps, pools and graphs. Blocks are freed before their pool goes."""

    def moves(self) -> Moves:
        moves = [*super().moves(), self.squeeze, *[self.allocate_in_pool, self.capture] * 2]
        moves += [self.replay, self.replay, self.drop_graph] if self.model.graphs else []
        return moves + [self.drop_pool] * bool(self.model.pools)

    def squeeze(self) -> None:
        """Some requests fail under the cap, and later steps on their blocks are then skipped."""
        live = sum(block.size for block in self.model.blocks.values())
        self.take("cap", limit=live + self.random.randint(24, 200) * MIB)
        for _ in range(self.pick([2, 4, 6])):
            if self.model.blocks and self.chance(0.3):
                self.take("free", block=self.pick(self.model.blocks))
            else:
                self.request(self.size(), self.stream(), self.some_pool())
        self.take("cap", limit=None)

    def allocate_in_pool(self) -> None:
        self.request(self.size(), self.stream(), self.pick([0, 1]))

    def capture(self) -> None:
        if self.private_graphs() and self.chance(0.4):
            self.borrow_a_pool()
            if self.chance(0.5):  # and the next borrows from the borrower
                self.record_graph(None, None, pool_of=self.private_graphs()[-1])
        else:
            self.record_graph(self.some_pool(), self.pick([None, None, None, "exception"]))

    def private_graphs(self) -> list[int]:
        return [
            name for name, each in self.model.graphs.items() if each.pool not in self.model.pools.values()
        ]

    def borrow_a_pool(self) -> None:
        if names := self.private_graphs():
            self.record_graph(None, None, pool_of=self.pick(names))

    def replay(self) -> None:
        self.take("replay", graph=self.pick(self.model.graphs))

    def drop_graph(self, **manner: bool) -> None:
        name = self.pick(self.model.graphs)
        if (pool := self.model.graphs[name].pool) not in self.model.pools.values():
            self.vacate(pool)
        self.let_go("drop_graph", graph=name, **manner)

    def drop_pool(self) -> None:
        name = self.pick(self.model.pools)
        self.vacate(self.model.pools[name])
        self.let_go("drop_pool", pool=name)

    def let_go(self, op: str, **fields: Any) -> None:
        """Often between two calls of empty_cache, of which the second has nothing else to go by."""
        around = self.chance(0.4)
        if around:
            self.empty_cache()
        self.take(op, **fields)
        if around:
            self.empty_cache()

    def vacate(self, pool: int) -> None:
        for name in [name for name, block in self.model.blocks.items() if block.pool == pool]:
            self.take("free", block=name)


class Outliving(Everything):
    """Blocks stay when their pool or graph goes."""

    def vacate(self, pool: int) -> None:
        pass


class InvalidCaptures(Blocks):
    """The driver invalidates a capture that synchronizes."""

    def moves(self) -> Moves:
        return [*[lambda: self.record_graph(None, "synchronize")] * 3, *super().moves()]

    def plan(self, length: int) -> Call:
        super().plan(length // 2)
        self.record_graph(None, "synchronize")
        return super().plan(length)
