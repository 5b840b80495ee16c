"""Worker side: play a sequence of steps on torch's allocator, and look at everything after each.

A step that names something which is not there is skipped, so any part of a sequence is a sequence.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.books import Books
from gpucts_cases.allocator.card import select_card
from gpucts_cases.allocator.contents import checksum, queue_row_sums, row_count, sample, stretches, write
from gpucts_cases.driver import Driver

STREAMS = 3  # for steps; one more holds the row sums
REPLAYED = 1 << 20  # added to the pattern that a graph writes
BUSY_CYCLES = 8_000_000  # some milliseconds: long enough to outlast the next step's start


class Abandoned(Exception):
    """Raised inside a capture, as by a user's code."""


@dataclass
class Block:
    data: torch.Tensor
    stream: int
    pool: int | None
    born: int


@dataclass
class Graph:
    graph: torch.cuda.CUDAGraph
    pool: int
    born: int


class Player:
    """Patterns and pools are numbered by the step that made them, from 1."""

    def __init__(self, driver: Driver, steps: list[dict[str, Any]]) -> None:
        self.streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(STREAMS))]
        self.blocks: dict[int, Block] = {}
        self.pools: dict[int, tuple[torch.cuda.MemPool, int]] = {}
        self.graphs: dict[int, Graph] = {}
        self.queued: list[tuple[int, int, torch.cuda.Event]] = []
        self.capped = False
        self.number = 0
        self.seen: dict[str, Any] = {"addresses": []}
        self.books = Books(driver, self.streams)
        rows: dict[int, int] = {}
        for step in steps:
            if "size" in step:
                rows[step["block"]] = max(rows.get(step["block"], 0), row_count(step["size"]))
        self.first_row = {name: sum(rows[other] for other in rows if other < name) for name in rows}
        with torch.cuda.stream(self.streams[STREAMS]):
            self.sums = self._empty(8 * sum(rows.values()) + 8).view(torch.int64)
        self.opening = {"outcome": "done", "size": 8 * len(self.sums), **self.seen, **self.books.read()}

    def play(self, step: dict[str, Any]) -> dict[str, Any]:
        self.number += 1
        self.seen = {"addresses": [], "outcome": "done"}
        busy = [not done.query() for _, _, done in self.queued]
        arguments = {key: value for key, value in step.items() if key != "op"}
        if not self._possible(step):
            self.seen["outcome"] = "skipped"
        else:
            try:
                ACTIONS[step["op"]](self, **arguments)
            except torch.OutOfMemoryError:
                self.seen |= {"outcome": "out of memory", "card_free": torch.cuda.mem_get_info()[0]}
        if step["op"] != "free_busy":  # whose work must still be queued during the next step
            self._read_queued(busy)
            self._read_blocks()
        return self.seen | self.books.read(totals=step["op"] == "empty_cache")

    def _possible(self, step: dict[str, Any]) -> bool:
        match step["op"]:
            case "allocate":
                return step["block"] not in self.blocks
            case "capture":
                return not (step["block"] in self.blocks or step["graph"] in self.graphs or self.capped)
            case "replay" | "drop_graph":
                return step["graph"] in self.graphs
            case "drop_pool":
                return step["pool"] in self.pools
        return "block" not in step or step["block"] in self.blocks

    def _read_queued(self, busy: list[bool]) -> None:
        torch.cuda.synchronize()
        self.seen["queued"] = [
            {"checksum": checksum(self._rows(self.sums, name, size).cpu()), "busy": still}
            for (name, size, _), still in zip(self.queued, busy, strict=True)
        ]
        self.queued = []

    def _read_blocks(self) -> None:
        for name, block in self.blocks.items():
            queue_row_sums(block.data, self._rows(self.sums, name, len(block.data)))
        sums = self.sums.cpu()
        self.seen["contents"] = [
            {"block": name, "checksum": checksum(self._rows(sums, name, len(block.data)))}
            | sample(block.data, self.number + name)
            for name, block in self.blocks.items()
        ]

    def _rows(self, sums: torch.Tensor, name: int, size: int) -> torch.Tensor:
        return sums.narrow(0, self.first_row[name], row_count(size))

    def _empty(self, size: int) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cuda")
        self.seen["addresses"].append(data.data_ptr())
        return data

    def _pool(self, name: int) -> tuple[torch.cuda.MemPool, int]:
        if name not in self.pools:
            self.pools[name] = torch.cuda.MemPool(), self.number
            self.books.pools[self.pools[name][0].id] = self.number
        return self.pools[name]

    def allocate(self, block: int, size: int, stream: int, pool: int | None = None) -> None:
        chosen, number = (None, None) if pool is None else self._pool(pool)
        routing = contextlib.nullcontext() if chosen is None else torch.cuda.use_mem_pool(chosen)
        with torch.cuda.stream(self.streams[stream]), routing:
            self.blocks[block] = Block(self._empty(size), stream, number, self.number)
        self.write(block)

    def write(self, block: int) -> None:
        target = self.blocks[block]
        with torch.cuda.stream(self.streams[target.stream]):
            write(target.data, self.number)

    def read(self, block: int) -> None:
        self.seen["stretches"] = stretches(self.blocks[block].data)

    def free(self, block: int) -> None:
        del self.blocks[block]

    def record_stream(self, block: int, stream: int) -> None:
        self.blocks[block].data.record_stream(self.streams[stream])

    def free_busy(self, block: int, stream: int) -> None:
        """Free a block while a kernel that will read it waits in a stream's queue."""
        data = self.blocks.pop(block).data
        with torch.cuda.stream(self.streams[stream]):
            torch.cuda._sleep(BUSY_CYCLES)
            queue_row_sums(data, self._rows(self.sums, block, len(data)))
        self.queued.append((block, len(data), self.streams[stream].record_event()))
        data.record_stream(self.streams[stream])

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def cap(self, limit: int | None = None) -> None:
        self.capped = limit is not None
        torch.cuda.set_per_process_memory_fraction(
            1.0 if limit is None else min(1.0, limit / self.books.capacity)
        )

    def drop_pool(self, pool: int) -> None:
        """torch requires a pool's graphs to go first. Its tensors may stay."""
        self.graphs = {name: each for name, each in self.graphs.items() if each.pool != self.pools[pool][1]}
        del self.pools[pool]

    def capture(
        self,
        graph: int,
        block: int,
        size: int,
        extra: int,
        stream: int,
        pool: int | None = None,
        failure: str | None = None,
    ) -> None:
        """The graph writes a pattern to a temporary of `size + extra` bytes, and copies it to the block."""
        handle: Any
        if pool is None:
            handle, number = torch.cuda.graph_pool_handle(), self.number
            self.books.pools[handle] = number
        else:
            handle, number = self._pool(pool)[0].id, self._pool(pool)[1]
        captured, side = torch.cuda.CUDAGraph(), self.streams[stream]
        try:
            # The outer context restores the stream, which torch's own leaves set when a capture is invalid.
            with torch.cuda.stream(side), torch.cuda.graph(captured, handle, side):
                temporary, output = self._empty(size + extra), self._empty(size)
                write(temporary, REPLAYED + self.number)
                write(temporary[:size], REPLAYED + self.number)
                output.copy_(temporary[:size])
                if failure == "exception":
                    raise Abandoned
                if failure == "synchronize":
                    side.synchronize()
        except (Abandoned, RuntimeError):
            if failure is None or len(self.seen["addresses"]) < 2:
                raise
            self.seen["outcome"] = "capture failed"
            return
        self.graphs[graph] = Graph(captured, number, self.number)
        self.blocks[block] = Block(output, stream, number, self.number)
        self.write(block)

    def replay(self, graph: int) -> None:
        """A graph may overwrite whatever else lives in its pool, so that gets a new pattern."""
        replayed = self.graphs[graph]
        torch.cuda.synchronize()  # queued work may read the pool too
        replayed.graph.replay()
        for block in self.blocks.values():
            if block.pool == replayed.pool and block.born != replayed.born:
                write(block.data, self.number)

    def drop_graph(self, graph: int) -> None:
        del self.graphs[graph]

    def finish(self) -> dict[str, Any]:
        """Give everything back."""
        self.seen = {"addresses": [], "outcome": "done"}
        self._read_queued([False] * len(self.queued))
        del self.sums
        for held in self.blocks, self.graphs, self.pools:
            held.clear()
        self.cap(None)
        torch.cuda.empty_cache()
        closing = self.seen | self.books.read()
        torch.cuda.memory._record_memory_history(None)
        return closing


ACTIONS: dict[str, Any] = {
    action.__name__: action
    for action in (
        *(Player.allocate, Player.write, Player.read, Player.free, Player.record_stream, Player.free_busy),
        *(Player.empty_cache, Player.cap, Player.drop_pool, Player.capture, Player.replay, Player.drop_graph),
    )
}


def play(call: Call, host: Host) -> Observation:
    select_card(call, host)
    player = Player(Driver(host.backend, str(host.library), host.index), call["steps"])
    steps = [player.play(step) for step in call["steps"]]
    closing = player.finish()
    if closing["segments"] or any(step.get("failure") == "synchronize" for step in call["steps"]):
        host.retire()
    return {"opening": player.opening, "steps": steps, "closing": closing}
