"""Generated input: state machines that plan steps against the model, and cycles."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.stateful import rule

from gpucts.host import Call
from gpucts.search import Planner
from gpucts_reference.allocator import EDGES, MIB, QUANTUM, Model, Settings
from gpucts_reference.allocator_rounds import cycle_footprint

MAX_SPLIT_MB = 64
MODES = {"expandable": {"expandable_segments": True}, "classic": {"expandable_segments": False}}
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

BOUNDARIES = sorted(
    {*EDGES.values(), 2048, 5 << 10, 768 << 10, 19 * MIB, 24 * MIB, 60 * MIB, MAX_SPLIT_MB * MIB}
)
NUDGES = (0, 1, -1, QUANTUM, -QUANTUM, -QUANTUM - 1)
sizes = st.one_of(
    st.sampled_from([edge + nudge for edge in BOUNDARIES for nudge in NUDGES if edge + nudge > 0]),
    st.integers(1, MIB),
    st.builds(lambda whole, less: whole * MIB - less, st.integers(2, 70), st.integers(0, MIB)),
)
streams = st.sampled_from([0, 0, 0, 1, 1, 2])
pools = st.sampled_from([None, None, None, None, 0, 1])

_BLOCKS = 10
_BUDGET = 3500 * MIB  # of all requests together, so that a sequence can share the card

T = TypeVar("T")
Moves = list[Callable[[], None]]


class StepPlanner(Planner):
    """One rule chooses among the moves that are possible, each listed as often as it should come up.

    With a rule for each, Hypothesis switches most off in any one example, and half of the examples idle.
    """

    options: dict[str, Any]

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[dict[str, Any]] = []

    def call(self) -> Call:
        # Hypothesis starts with the plainest plan, which is not worth a worker.
        assume(len({step["op"] for step in self.steps}) > 4)
        return {"settings": self.options, "steps": self.steps}

    def moves(self) -> Moves:
        raise NotImplementedError

    @rule(data=st.data())
    def advance(self, data: st.DataObject) -> None:
        self.draw = data.draw
        self.pick(self.moves())()

    def pick(self, choices: Iterable[T]) -> T:
        listed = list(choices)
        return listed[self.draw(st.integers(0, len(listed) - 1))]


class Blocks(StepPlanner):
    """Allocation and freeing on several streams."""

    def __init__(self) -> None:
        super().__init__()
        self.model = Model()
        self.spent = 0

    def moves(self) -> Moves:
        on_blocks: Moves = [*[self.free] * 6, self.touch, self.record_stream, self.free_busy, self.free_busy]
        return [
            *[self.allocate] * 10 * self.has_room(),
            *on_blocks * bool(self.model.blocks),
            self.empty_cache,
        ]

    def take(self, op: str, **fields: Any) -> None:
        self.steps.append({"op": op, **fields})
        made = self.model.apply(self.steps[-1]).allocated
        self.spent += sum(Settings(**self.options).footprint(block.size) for block in made)

    def has_room(self) -> bool:
        return len(self.model.blocks) < _BLOCKS and self.spent < _BUDGET

    def vacancy(self) -> int:
        return min(set(range(_BLOCKS + 1)) - self.model.blocks.keys())

    def request(self, size: int, stream: int, pool: int | None) -> None:
        if self.has_room():
            self.take("allocate", block=self.vacancy(), size=size, stream=stream, pool=pool)

    def allocate(self) -> None:
        self.request(self.draw(sizes), self.draw(streams), None)

    def free(self) -> None:
        self.take("free", block=self.pick(self.model.blocks))
        if self.pick([False, False, True]):
            self.empty_cache()

    def touch(self) -> None:
        self.take(self.pick(["write", "read"]), block=self.pick(self.model.blocks))

    def record_stream(self) -> None:
        self.take("record_stream", block=self.pick(self.model.blocks), stream=self.pick(range(3)))

    def free_busy(self) -> None:
        block = self.model.blocks[name := self.pick(self.model.blocks)]
        self.take("free_busy", block=name, stream=self.pick(range(3)))
        match self.pick(["the request that it would serve best", "empty_cache", "anything"]):
            case "empty_cache":
                self.empty_cache()
            case "the request that it would serve best":
                pool = next((key for key, number in self.model.pools.items() if number == block.pool), None)
                self.request(block.size, block.stream, pool)

    def empty_cache(self) -> None:
        self.take("empty_cache")

    def record_graph(self, pool: int | None, failure: str | None) -> None:
        names = {"graph": min({0, 1, 2} - self.model.graphs.keys()), "block": self.vacancy()}
        amounts = {"size": self.draw(sizes), "extra": self.draw(st.just(0) | sizes)}
        self.take("capture", **names, **amounts, stream=self.pick([1, 2]), pool=pool, failure=failure)


class Everything(Blocks):
    """Also caps, pools and graphs. Blocks are freed before their pool goes."""

    def moves(self) -> Moves:
        moves = super().moves()
        if self.has_room():
            moves += [self.squeeze, self.allocate_in_pool, self.allocate_in_pool]
            moves += [self.capture] * 2 * (len(self.model.graphs) < 3)
        if self.model.graphs:
            moves += [self.replay, self.replay, self.drop_graph]
        return moves + [self.drop_pool] * bool(self.model.pools)

    def squeeze(self) -> None:
        """Some requests fail under the cap, and later steps on their blocks are then skipped."""
        live = sum(block.size for block in self.model.blocks.values())
        self.take("cap", limit=live + self.draw(st.integers(24, 200)) * MIB)
        for _ in range(self.pick([2, 4, 6])):
            if self.model.blocks and self.pick(range(3)) == 2:
                self.take("free", block=self.pick(self.model.blocks))
            else:
                self.request(self.draw(sizes), self.draw(streams), self.draw(pools))
        self.take("cap", limit=None)

    def allocate_in_pool(self) -> None:
        self.request(self.draw(sizes), self.draw(streams), self.pick([0, 1]))

    def capture(self) -> None:
        self.record_graph(self.draw(pools), self.pick([None, None, None, "exception"]))

    def replay(self) -> None:
        self.take("replay", graph=self.pick(self.model.graphs))

    def drop_graph(self) -> None:
        name = self.pick(self.model.graphs)
        if (pool := self.model.graphs[name].pool) not in self.model.pools.values():
            self.vacate(pool)
        self.take("drop_graph", graph=name)

    def drop_pool(self) -> None:
        name = self.pick(self.model.pools)
        self.vacate(self.model.pools[name])
        self.take("drop_pool", pool=name)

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
        return [*[lambda: self.record_graph(None, "synchronize")] * 3 * self.has_room(), *super().moves()]


def planner(machine: type[StepPlanner], options: dict[str, Any]) -> type[Planner]:
    return type(machine.__name__, (machine,), {"options": options})


def cycles(options: dict[str, Any]) -> st.SearchStrategy[Call]:
    """As many rounds as the budget allows, up to 40."""

    def entries(sizes: st.SearchStrategy[int], spans: st.SearchStrategy[int | str]) -> st.SearchStrategy[Any]:
        rarely = st.sampled_from([0, 0, 0, 1])
        return st.fixed_dictionaries(
            {"size": sizes, "span": spans, "stream": rarely, "recorded": rarely.map(bool)}
        )

    def call(cycle: list[dict[str, Any]]) -> Call:
        rounds = min(40, _BUDGET // cycle_footprint(Settings(**options), cycle))
        return {"settings": options, "cycle": list(cycle), "rounds": rounds}

    passing = st.lists(entries(sizes, st.integers(0, 4)), min_size=1, max_size=4)
    kept = st.lists(
        entries(st.integers(1, 4 * MIB) | st.integers(MIB, 4 * MIB) | sizes, st.just("kept")), max_size=2
    )
    return st.builds(list.__add__, passing, kept).flatmap(st.permutations).map(call)
