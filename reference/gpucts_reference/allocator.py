"""A model of PyTorch's caching allocator: what is live after each step, and how requests are rounded.

Where a block goes is policy, so the model does not predict addresses. It is told them, and
`allocator_audit` checks them.
"""

from dataclasses import dataclass, field
from typing import Any

MIB = 1 << 20
QUANTUM = 512
SMALL_LIMIT = MIB
SMALL_CHUNK, LARGE_CHUNK = 2 * MIB, 20 * MIB
EDGES = {
    "one quantum": QUANTUM,
    "the small pool's limit": SMALL_LIMIT,
    "a small chunk": SMALL_CHUNK,
    "a segment of its own": 10 * MIB,
    "a large chunk": LARGE_CHUNK,
    "two large chunks": 2 * LARGE_CHUNK,
}
REPLAYED = 1 << 20
"""Added to the pattern that a graph writes."""

STREAMS = 3
STEP_KINDS = (
    *("allocate", "write", "read", "free", "record_stream", "free_busy", "empty_cache", "cap"),
    *("drop_pool", "capture", "replay", "drop_graph"),
)

Step = dict[str, Any]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Settings:
    """The allocator's options, under their own names."""

    expandable_segments: bool
    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int | None = None
    roundup_power2_divisions: int | None = None
    garbage_collection_threshold: float | None = None
    release_lock_on_cudamalloc: bool | None = None

    def __str__(self) -> str:
        return ",".join(f"{name}:{value}" for name, value in vars(self).items() if value is not None)

    def rounded(self, size: int) -> int:
        divisions = self.roundup_power2_divisions or 1
        if divisions > 1 and size > QUANTUM * divisions:
            return round_up(size, (1 << size.bit_length() - 1) // divisions)
        return round_up(size, QUANTUM)

    def is_large(self, size: int) -> bool:
        return self.rounded(size) > SMALL_LIMIT

    def block_sizes(self, size: int) -> range:
        """A classic large block keeps a remainder that is too small, or not allowed, to be split off."""
        least, spare = self.rounded(size), 0
        if self.is_large(size) and not self.expandable_segments:
            whole = self.max_split_size_mb is not None and least >= self.max_split_size_mb * MIB
            spare = (self.max_non_split_rounding_mb or 20) * MIB if whole else MIB
        return range(least, least + spare + 1, QUANTUM)

    def footprint(self, size: int) -> int:
        """The most that one request may add to the reserved memory, with either kind of segment."""
        return round_up(self.rounded(size), LARGE_CHUNK if self.is_large(size) else SMALL_CHUNK)


@dataclass(eq=False)
class Block:
    """Patterns, pools and births are numbers of steps, from 1."""

    size: int
    stream: int
    pool: int | None
    born: int
    pattern: int
    address: int = 0
    recorded: set[int] = field(default_factory=set)  # the other streams that use it


@dataclass
class Graph:
    pool: int
    born: int
    touches: list[Block]


@dataclass
class Effects:
    allocated: list[Block] = field(default_factory=list)
    freed: list[Block] = field(default_factory=list)


class Model:
    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self.pools: dict[int, int] = {}
        self.graphs: dict[int, Graph] = {}
        self.limit: int | None = None
        self.number = 0

    def open_pools(self) -> set[int]:
        """Pools whose free memory is theirs to keep."""
        return {*self.pools.values(), *(graph.pool for graph in self.graphs.values())}

    def is_possible(self, step: Step) -> bool:
        """Otherwise the step is skipped, as after an allocation that ran out of memory."""
        match step["op"]:
            case "allocate":
                return step["block"] not in self.blocks
            case "capture":
                return (
                    step["block"] not in self.blocks
                    and step["graph"] not in self.graphs
                    and self.limit is None
                )
            case "replay" | "drop_graph":
                return step["graph"] in self.graphs
            case "drop_pool":
                return step["pool"] in self.pools
        return "block" not in step or step["block"] in self.blocks

    def apply(self, step: Step, out_of_memory: bool = False) -> Effects:
        self.number += 1
        if (
            step["op"] not in STEP_KINDS
            or step.get("size", 1) < 1
            or step.get("stream", 0) not in range(STREAMS)
        ):
            raise ValueError(f"step {self.number} has no such op, size or stream: {step}")
        if not self.is_possible(step):
            return Effects()
        match step["op"]:
            case "allocate" | "capture":
                return self._allocate(step, out_of_memory)
            case "write":
                self.blocks[step["block"]].pattern = self.number
            case "record_stream":
                self._record(step)
            case "free":
                return Effects(freed=[self.blocks.pop(step["block"])])
            case "free_busy":
                self._record(step)
                return Effects(freed=[self.blocks.pop(step["block"])])
            case "cap":
                self.limit = step.get("limit")
            case "replay":
                graph = self.graphs[step["graph"]]
                for block in self.blocks.values():
                    if block.pool == graph.pool:
                        block.pattern = REPLAYED + graph.born if block.born == graph.born else self.number
            case "drop_graph":
                del self.graphs[step["graph"]]
            case "drop_pool":
                pool = self.pools.pop(step["pool"])
                self.graphs = {name: graph for name, graph in self.graphs.items() if graph.pool != pool}
        return Effects()

    def finish(self) -> Effects:
        freed = list(self.blocks.values())
        self.blocks, self.pools, self.graphs, self.limit = {}, {}, {}, None
        return Effects(freed=freed)

    def _record(self, step: Step) -> None:
        block = self.blocks[step["block"]]
        block.recorded |= {step["stream"]} - {block.stream}

    def _allocate(self, step: Step, out_of_memory: bool) -> Effects:
        pool = None if step.get("pool") is None else self.pools.setdefault(step["pool"], self.number)
        if out_of_memory:
            return Effects()
        block = Block(step["size"], step["stream"], pool, self.number, self.number)
        if step["op"] == "allocate":
            self.blocks[step["block"]] = block
            return Effects([block])
        block.pool = pool or self.number
        temporary = Block(step["size"] + step["extra"], step["stream"], block.pool, self.number, 0)
        if step.get("failure"):
            return Effects([temporary, block], [temporary, block])
        self.blocks[step["block"]] = block
        self.graphs[step["graph"]] = Graph(block.pool, self.number, [temporary, block])
        return Effects([temporary, block], [temporary])
