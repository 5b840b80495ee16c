"""What is live in a program on torch's allocator. Each step's `apply` changes it, and returns `Effects`.

Where a block goes is the allocator's policy, so the model does not predict addresses. It is told them.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from gpucts_reference.allocator.spans import Span

REPLAYED = 1_000_003
"""Added to the pattern that a graph writes. It is odd, so that no checksum loses it."""
STREAMS = 3
"""For the steps. One more stream holds the row sums."""


@dataclass(eq=False)
class Block:
    """Pools and patterns are known by the number of the step that made them."""

    size: int
    stream: int
    pool: int | None
    made_in: int
    pattern: int | None
    """None if it was never written."""
    address: int = 0
    recorded: set[int] = field(default_factory=set)
    """The other streams that use it."""

    @property
    def span(self) -> Span:
        return self.address, self.address + self.size


@dataclass
class Graph:
    pool: int
    writes: list[Block]
    lost_its_memory: bool = False
    """A replay would then fault the GPU."""


@dataclass
class OpenCapture:
    """One that has begun and not ended."""

    name: int
    graph: Graph
    thread: int
    streams: list[int]
    mode: str
    disturbed: bool = False
    """In the global mode, another thread has taken a step. That may fail, and invalidate the capture."""


@dataclass(frozen=True)
class QueuedWork:
    """Work on a block that is still in its stream's queue when the block is freed."""

    block: Block
    name: int
    stream: int
    kind: Literal["checksum", "upload", "download"]


@dataclass(frozen=True)
class Copied:
    """The start of a block that a step copies to the host, and the pattern that must be there."""

    name: int
    size: int
    pattern: int | None


@dataclass
class Effects:
    """What a step does, in the terms that the checkers understand."""

    allocated: list[Block] = field(default_factory=list)
    freed: list[Block] = field(default_factory=list)
    request: Block | None = None
    """The one block that the step asks for, whether or not it gets it."""
    request_names_a_pool: bool = False
    may_release: bool = False
    """It may give memory back to the driver."""
    empties_cache: bool = False
    ends_program: bool = False
    starts_capture: bool = False
    """torch then allocates state for its random number generator."""
    capture_failure: Literal["exception", "synchronize"] | None = None
    """How the step makes its own capture fail."""
    defers_frees: bool = False
    """The frees that are pending may have no events yet, so the next request need not collect them."""
    waits_first: bool = False
    """It begins by waiting for all queued work."""
    queued: QueuedWork | None = None
    copied: Copied | None = None
    failed_to_resize: Block | None = None
    imports_foreign_memory: bool = False
    pinned: Block | None = None
    unpinned: Block | None = None
    prefetched: int = 0
    """The size of pinned blocks that it allocates, uploads and frees, one after another."""
    behind_another_stream: bool = False
    passed_through_peer: Block | None = None
    replayed: Graph | None = None
    resets: str | None = None
    """Which statistics."""
    options: dict[str, Any] | None = None
    spare_memory: int | None = None
    """It sets the memory limit so many bytes above what is reserved."""
    forks: bool = False


class Model:
    """Tables are keyed by the names that steps use."""

    def __init__(self) -> None:
        self.number = 0
        """Of the latest step, from 1."""
        self.blocks: dict[int, Block] = {}
        self.pinned: dict[int, Block] = {}
        self.foreign_names: set[int] = set()
        """Of raw requests and DLPack imports, for good: a failed capture can change a name's block."""
        self.pools: dict[int, int] = {}
        """The number of each MemPool."""
        self.pool_kinds: dict[int | None, str] = {}
        """By number, for the pools that are not plain."""
        self.no_split_pools: set[int | None] = set()
        self.entered: defaultdict[int, list[int]] = defaultdict(list)
        """By thread, the pools that it is in, the innermost last."""
        self.checkpoints: dict[int, tuple[int, dict[int, Block]]] = {}
        """The number of the pool, and the blocks that were live in it."""
        self.graphs: dict[int, Graph] = {}
        self.reusable_graphs = 0
        """Graph objects that were reset, and will capture again."""
        self.capture: OpenCapture | None = None
        self.limit: int | None = None
        self.injection: Literal["once", "lasting"] | None = None
        """Whether a driver call is set to fail."""

    @property
    def may_run_out(self) -> bool:
        return self.limit is not None or self.injection is not None

    def entered_pools(self) -> set[int]:
        return {pool for pools in self.entered.values() for pool in pools}

    def pools_in_use(self) -> set[int]:
        return self.entered_pools() | ({self.capture.graph.pool} if self.capture else set())

    def open_pools(self) -> set[int]:
        """Pools whose free memory is theirs to keep."""
        return {*self.pools.values(), *self.pools_in_use(), *(graph.pool for graph in self.graphs.values())}

    def pool_named(self, name: int) -> int:
        """Its number. A plain pool is made by the first step that names it."""
        return self.pools.setdefault(name, self.number)

    def capture_on(self, stream: int) -> OpenCapture | None:
        return self.capture if self.capture and stream in self.capture.streams else None

    def is_beside_a_capture(self, thread: int) -> bool:
        return self.capture is not None and thread != self.capture.thread

    def replay(self, graph: Graph) -> None:
        """A graph may overwrite whatever else lives in its pool, so the step writes that anew."""
        for block in self.blocks.values():
            if block.pool == graph.pool:
                block.pattern = REPLAYED + block.made_in if block in graph.writes else self.number

    def discard_capture(self) -> list[Block]:
        """Ends the open capture without a graph. Its blocks were never written, so they are freed."""
        capture, self.capture = self.capture, None
        names = [name for name, block in self.blocks.items() if capture and block in capture.graph.writes]
        return [self.blocks.pop(name) for name in names]

    def free_everything(self) -> None:
        for table in self.blocks, self.pinned, self.pools, self.graphs, self.entered, self.checkpoints:
            table.clear()
        self.capture = self.limit = self.injection = None
