"""The steps of a sequence, as a user's program would take them on torch's allocator."""

import contextlib
import ctypes
import os
import re
import signal
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from gpucts.host import Call, Host
from gpucts_cases.allocator.worker.contents import stretches, write
from gpucts_cases.allocator.worker.pools import STREAMS, Pool, Threads, lender_of, raw_block, streams_of
from gpucts_cases.allocator.worker.readings import BUSY_CYCLES, Reader
from gpucts_cases.allocator.worker.snapshots import SMALL_CHUNK, Snapshots, current_settings
from gpucts_cases.allocator.worker.trap import Trap
from gpucts_cases.kits.worker.card import other_card
from gpucts_cases.kits.worker.kernels import Kernels, Token, kernels_of

REPLAYED = 1_000_003  # added to the pattern that a graph writes; odd, so that no checksum loses it
_FROM_ANY_CARD = {"free", "record_stream", "empty_cache", "cap", "reset", "unpin"}
_FROM_ANY_CARD |= {"drop_graph", "enter_pool", "leave_pool", "drop_pool"}


class Abandoned(torch.cuda.OutOfMemoryError):
    """Raised inside a capture or a pool, as by a user's code."""


@dataclass
class Block:
    data: torch.Tensor
    stream: int
    pool: int | None
    graph: int | None = None
    """The number of the graph that writes it."""
    recorded: set[int] = field(default_factory=set)


@dataclass
class Graph:
    graph: torch.cuda.CUDAGraph
    pool: int
    number: int
    spans: list[range] = field(default_factory=list)
    """What it writes."""


@dataclass
class Capture:
    name: int
    graph: Graph
    thread: int
    streams: list[int]
    mode: str
    disturbed: bool = False


def is_capture_error(error: BaseException) -> bool:
    """Whether it is the driver's word on a capture, and not a failure of torch's own."""
    return bool(re.search(r"(CUDA|HIP)( driver)? error: .*captur", str(error)))


def _wait_for(child: int) -> int | str:
    """Its exit status. The wait is counted in polls, which a job that is suspended does not use up."""
    for _ in range(3000):
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return "a hang"


def _span(data: torch.Tensor) -> range:
    return range(data.data_ptr(), data.data_ptr() + len(data))


class Program:
    """Each kind of step is a method. Patterns, pools and graphs are numbered by the step that made them."""

    def __init__(self, call: Call, host: Host, trap: Trap | None, brief: bool) -> None:
        """If `brief`, nobody will look at the contents."""
        self.crowded, self.ballast = call.get("crowded", False), list[int]()
        self.reads, self.brief = not (brief or call.get("untouched")), brief
        self.bystander = other_card(call, host)
        self.host, self.trap, self.kernels = host, trap, kernels_of(host) if self.reads else Token()
        self.host_kernels = Kernels() if self.reads else Token()
        self.streams = streams_of(host.index)
        # An exit frees these in this order, and torch requires a pool's graphs to go first.
        self.blocks: dict[int, Block] = {}
        self.pinned: dict[int, torch.Tensor] = {}
        self.once_pinned: set[int] = set()
        self.capture: Capture | None = None
        self.graphs: dict[int, Graph] = {}
        self.husks: list[torch.cuda.CUDAGraph] = []
        self.spares: list[torch.cuda.CUDAGraph] = []
        self.threads = Threads(host, lasting=brief)
        self.pools: dict[int, Pool] = {}
        self.limit: int | None = None
        self.number, self.thread, self.has_lent = 0, 0, False
        self.snapshots = Snapshots(host, self.streams, self.bystander)
        with torch.cuda.stream(self.streams[STREAMS]):
            self.reader = Reader(self.kernels, call["steps"])
        self.seen: dict[str, Any] = {"addresses": [self.reader.sums.data_ptr()], "outcome": "done"}

    def take(self, step: dict[str, Any]) -> None:
        self.number, self.thread = self.number + 1, step.get("thread", 0)
        self.seen = {"addresses": [], "outcome": "done"}
        self.reader.note_busy()
        if not self._possible(step):
            self.seen["outcome"] = "skipped"
            return
        if self.capture and self.capture.mode == "global":
            self.capture.disturbed |= self.thread != self.capture.thread
        arguments = {key: value for key, value in step.items() if key not in ("op", "thread", "current")}
        method = self.capture_whole if step["op"] == "capture" else getattr(self, step["op"])
        card = self.bystander if step["op"] in _FROM_ANY_CARD and not self.capture else -1
        stream = self.streams[step["current"]] if step.get("current") and not self.capture else None

        def from_that_card() -> None:
            with torch.cuda.stream(stream), torch.cuda.device(card):
                before = torch.cuda.current_stream()
                method(**arguments)
                if (after := torch.cuda.current_stream()) != before:
                    which = "stream" if after.device == before.device else "card"
                    self.seen["side effect"] = f"another card or stream is left current (the {which})"

        self.threads.run(self.thread, from_that_card)
        if self.snapshots.bystander_has_changed():
            self.seen["side effect"] = "another card's statistics have changed"

    def finish(self) -> None:
        """Gives everything back."""
        self.seen = {"addresses": [], "outcome": "done"}
        self.refuse()
        self.cap()
        if self.capture:
            self.threads.run(self.capture.thread, self.end_capture)
        self.reader.note_busy()
        self.seen["queued"] = self.reader.read_queued()
        self.threads.close()
        del self.reader.sums
        for held in self.blocks, self.pinned, self.graphs, self.husks, self.spares, self.pools:
            held.clear()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        if self.trap:
            self.trap.close()

    def _possible(self, step: dict[str, Any]) -> bool:
        match step["op"]:
            case "allocate":
                return step["block"] not in self.blocks
            case "capture":
                taken = step["block"] in self.blocks or step["graph"] in self.graphs
                return not (taken or self.limit) and step.get("pool_of", -1) in (-1, *self.graphs)
            case "begin_capture":
                return step["graph"] not in self.graphs
            case "end_capture":
                return self.capture is not None
            case "replay" | "drop_graph":
                return step["graph"] in self.graphs
            case "new_pool" | "drop_pool":
                return (step["pool"] in self.pools) is (step["op"] == "drop_pool")
            case "leave_pool":
                return bool(self.threads.entered[self.thread])
            case "pin" | "upload" | "unpin" | "unpin_busy":
                return (step["pinned"] in self.pinned) is (step["op"] != "pin")
        return "block" not in step or step["block"] in self.blocks

    def _empty(self, size: int, raw: bool = False) -> torch.Tensor:
        data = (
            raw_block(size, self.streams[STREAMS])
            if raw
            else torch.empty(size, dtype=torch.uint8, device="cuda")
        )
        self.seen["addresses"].append(data.data_ptr())
        return data

    # Blocks

    def allocate(
        self, block: int, size: int, stream: int, pool: int | None = None, raw: bool = False
    ) -> None:
        routing = contextlib.nullcontext() if pool is None else torch.cuda.use_mem_pool(self._pool(pool).pool)
        entered = [each.number for _, each in self.threads.entered[self.thread]]
        home = next(reversed(entered), None) if pool is None else self.pools[pool].number
        graph = self.capture.graph if self.capture and stream in self.capture.streams else None
        with torch.cuda.stream(self.streams[stream]):
            with routing:
                data = self._empty(size, raw)
            write(self.kernels, data, self.number + REPLAYED * bool(graph))
        if graph:
            graph.spans.append(_span(data))
        self.blocks[block] = Block(data, stream, *((graph.pool, graph.number) if graph else (home, None)))

    def write(self, block: int) -> None:
        target = self.blocks[block]
        with torch.cuda.stream(self.streams[target.stream]):
            write(self.kernels, target.data, self.number)

    def read(self, block: int) -> None:
        self.seen["stretches"] = stretches(self.blocks[block].data)

    def _as_inside_torch_cuda_graph(self) -> torch.cuda.StreamContext:
        capture = self.capture if self.capture and self.capture.thread == self.thread else None
        return torch.cuda.stream(self.streams[capture.streams[0]] if capture else None)

    def free(self, block: int) -> None:
        with self._as_inside_torch_cuda_graph():
            del self.blocks[block]

    def record_stream(self, block: int, stream: int) -> None:
        """A block of odd size is recorded through a view of its end."""
        data = self.blocks[block].data
        with self._as_inside_torch_cuda_graph():
            (data[-1:] if len(data) % 2 else data).record_stream(self.streams[stream])
        self.blocks[block].recorded.add(stream)

    def free_busy(self, block: int, stream: int) -> None:
        """Free a block while a kernel that will read it waits in a stream's queue."""
        with torch.cuda.stream(self.streams[stream]):
            self.reader.queue_sums(block, self.blocks[block].data)
        if stream not in self.blocks[block].recorded:  # a second call would make up for a lost first
            self.record_stream(block, stream)
        del self.blocks[block]

    def empty_cache(self, host: bool = False) -> None:
        if host:
            torch._C._host_emptyCache()
        torch.cuda.empty_cache()

    # The process

    def cap(self, limit: int | None = None, spare: int | None = None) -> None:
        self.limit = limit if spare is None else torch.cuda.memory_reserved(self.host.index) + spare
        driver, capacity = self.snapshots.driver, self.snapshots.capacity
        if not self.crowded:
            torch.cuda.set_per_process_memory_fraction(
                min(1.0, (self.limit or capacity) / capacity), self.host.index
            )
            return
        while self.ballast:
            driver.release(self.ballast.pop())
        if spare is not None:
            free = torch.cuda.mem_get_info(self.host.index)[0] // SMALL_CHUNK * SMALL_CHUNK
            self.ballast.append(driver.create(-((spare - free) // SMALL_CHUNK) * SMALL_CHUNK))

    def refuse(self, **plan: Any) -> None:
        if self.trap:
            self.trap.refuse(**plan)

    def configure(self, settings: dict[str, Any]) -> None:
        given = (f"{name}:{value}" for name, value in settings.items() if value is not None)
        torch.cuda.memory._set_allocator_settings(",".join(given))
        self.seen["settings"] = current_settings()

    def reset(self, statistics: str) -> None:
        card = [] if statistics.endswith("_host") else [self.host.index]
        getattr(torch.cuda, f"reset_{statistics}_memory_stats")(*card)

    def fork(self, orderly: bool = False) -> None:
        """The child tidies up and drops the tensors that it has inherited, as a data loader's may."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the threads, which are all idle
            child = os.fork()
        if not child:
            try:
                torch.cuda.memory_allocated()
                torch.cuda.empty_cache()
            except Exception:
                os._exit(1)
            self.blocks.clear()
            self.pinned.clear()
            ctypes.pythonapi.Py_Exit(0) if orderly else os._exit(0)
        self.seen["exit status"] = status = _wait_for(child)
        if status == "a hang":
            self.seen["stopped"] = "another would take the call past its time limit"

    # Pools

    def _pool(self, name: int) -> Pool:
        if name not in self.pools:
            self.new_pool(name)
        return self.pools[name]

    def new_pool(self, pool: int, kind: str | None = None, no_split: bool = False) -> None:
        options: dict[str, Any] = {kind: True} if kind else {}
        if kind == "pluggable":
            lender = lender_of(self.host.backend, str(self.host.library), self.host.index)
            options, self.has_lent = {"allocator": lender.allocator}, True
        options |= {"no_split": True} if no_split else {}
        with torch.cuda.device(self.host.index):
            self.pools[pool] = Pool(made := torch.cuda.MemPool(**options), self.number)
        self.snapshots.pools[made.id] = self.number

    def enter_pool(self, pool: int) -> None:
        self.threads.enter(self.thread, self._pool(pool))

    def leave_pool(self, raising: bool = False) -> None:
        self.threads.leave(self.thread, Abandoned if raising else None)

    def drop_pool(self, pool: int) -> None:
        """torch requires a pool's graphs to go first. Its tensors may stay."""
        self.graphs = {
            name: each for name, each in self.graphs.items() if each.pool != self.pools[pool].number
        }
        del self.pools[pool]

    # Graphs

    def _new_graph(self, pool: int | None) -> tuple[Graph, Any]:
        """With the handle of its pool."""
        graph = self.spares.pop() if self.spares else torch.cuda.CUDAGraph()
        if pool is not None:
            return Graph(graph, self._pool(pool).number, self.number), self.pools[pool].pool.id
        self.snapshots.pools[handle := torch.cuda.graph_pool_handle()] = self.number
        return Graph(graph, self.number, self.number), handle

    def capture_whole(
        self,
        graph: int,
        block: int,
        size: int,
        extra: int,
        stream: int,
        pool: Any = None,
        failure: Any = None,
        pool_of: int | None = None,
    ) -> None:
        """The graph writes a pattern to a temporary of `size + extra` bytes, and copies it to the block."""
        (captured, handle), side = self._new_graph(pool), self.streams[stream]
        if pool_of is not None:
            captured.pool, handle = self.graphs[pool_of].pool, self.graphs[pool_of].graph.pool()
        elif pool is None and failure is None:  # a graph that fails cannot say which pool it has made
            handle = None
        # torch leaves its stream current when a capture is invalid.
        restoring = torch.cuda.stream(side if failure == "synchronize" else None)
        try:
            with restoring, torch.cuda.graph(captured.graph, handle, side):
                temporary, output = self._empty(size + extra), self._empty(size)
                write(self.kernels, temporary, REPLAYED + self.number)
                write(self.kernels, temporary[:size], REPLAYED + self.number)
                output.copy_(temporary[:size])
                if failure == "exception":
                    raise Abandoned
                if failure == "synchronize":
                    side.synchronize()
        except RuntimeError as error:
            asked_for = is_capture_error(error) if failure == "synchronize" else isinstance(error, Abandoned)
            if not asked_for or len(self.seen["addresses"]) < 2:
                raise
            self.seen["outcome"] = "capture failed"
            return
        if handle is None:
            self.snapshots.pools[captured.graph.pool()] = captured.pool
        captured.spans = [_span(temporary), _span(output)]
        self.graphs[graph] = captured
        self.blocks[block] = Block(output, stream, captured.pool, captured.number)
        self.write(block)

    def begin_capture(self, graph: int, streams: list[int], mode: str, pool: int | None = None) -> None:
        self.seen["queued"] = self.reader.read_queued()
        captured, handle = self._new_graph(pool)
        first, *others = (self.streams[number] for number in streams)
        with torch.cuda.stream(first):
            captured.graph.capture_begin(handle, capture_error_mode=mode)
        self.capture = Capture(graph, captured, self.thread, streams, mode)
        for other in others:
            other.wait_stream(first)

    def end_capture(self, abandon: bool = False, failed: bool = False) -> None:
        """To abandon is to reset the graph and drop it, without ending its capture first."""
        assert self.capture
        capture, self.capture = self.capture, None
        first, *others = (self.streams[number] for number in capture.streams)
        may_fail = failed or capture.disturbed
        with torch.cuda.stream(first), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an empty graph
            try:
                for other in others:
                    first.wait_stream(other)
            except RuntimeError as error:
                if not (may_fail and is_capture_error(error)):
                    raise
            try:
                capture.graph.graph.reset() if abandon and not failed else capture.graph.graph.capture_end()
            except RuntimeError as error:
                if not (may_fail and is_capture_error(error)):
                    raise
                failed = True
            number, name, graph = (
                capture.graph.number,
                capture.name,
                None if abandon or failed else capture.graph,
            )
            del capture
            if torch.cuda.is_current_stream_capturing():
                self.seen["outcome"] = self.seen["stopped"] = "still capturing"
            elif failed:
                self.seen["outcome"] = "capture failed"
        if graph:
            self.graphs[name] = graph
            self.replay(name)
        else:
            self.blocks = {name: block for name, block in self.blocks.items() if block.graph != number}

    def replay(self, graph: int, late: bool = False) -> None:
        """A graph may overwrite whatever else lives in its pool, so that gets a new pattern."""
        replayed = self.graphs[graph]
        if not all(self.snapshots.holds(replayed.pool, span) for span in replayed.spans):
            self.seen["stopped"] = "the graph has lost its memory, and would fault the GPU"
            return
        torch.cuda.synchronize()  # queued work may read the pool too
        if late:
            self.kernels.linger(BUSY_CYCLES)
        replayed.graph.replay()
        for block in self.blocks.values():
            if block.pool == replayed.pool and block.graph != replayed.number:
                write(self.kernels, block.data, self.number)

    def drop_graph(
        self, graph: int, reset: bool = False, again: bool = False, replaying: bool = False
    ) -> None:
        """After a reset the object lives on, and must hold nothing. It may then capture again."""
        if replaying:
            with torch.cuda.device(self.host.index):  # only the drop is from any card
                self.replay(graph, late=True)
        dropped = self.graphs.pop(graph).graph
        if reset:
            dropped.reset()
            (self.spares if again else self.husks).append(dropped)

    # Pinned memory

    def pin(self, pinned: int, size: int) -> None:
        """A block of odd size is pinned once it is written, as a data loader's batch is.

        Not in rounds, where the pageable ones would fragment the heap, which looks like a leak.
        """
        at_once = not size % 2 or self.brief or bool(self.capture)
        data = torch.empty(size, dtype=torch.uint8, pin_memory=at_once)
        write(self.host_kernels, data, self.number)
        self.pinned[pinned] = data if at_once else data.pin_memory()
        self.once_pinned |= {self.pinned[pinned].data_ptr()} if size > SMALL_CHUNK // 4 else set()
        if not self.capture and not self.pinned[pinned].is_pinned():
            self.seen["side effect"] = "memory that was asked for as pinned is pageable"

    def upload(self, pinned: int, stream: int) -> None:
        with torch.cuda.stream(self.streams[stream]):
            self.reader.pass_through(pinned, self.pinned[pinned])

    def unpin(self, pinned: int) -> None:
        del self.pinned[pinned]

    def unpin_busy(self, pinned: int, stream: int, copy: str) -> None:
        """Free a pinned block while a copy from it, or to it, waits in a stream's queue."""
        with torch.cuda.stream(self.streams[stream]):
            self.reader.queue_copy(pinned, self.pinned.pop(pinned), copy)
