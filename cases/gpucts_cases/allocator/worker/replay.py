"""Replays a job's requests and frees. The replay itself takes no GPU memory, so the peak is the job's."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any, NamedTuple

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.limits import MemoryLimit
from gpucts_cases.kits.worker.descriptors import allow_most_descriptors
from gpucts_cases.kits.worker.garbage import without_garbage_collection
from gpucts_cases.kits.worker.gpu import all_segments, select_gpu
from gpucts_reference.allocator.problems.replays import (
    LeftAfterReplay,
    LiveBlockHandedOut,
    NeverSettles,
    ReplayProblem,
    WrongEndsOfBlock,
)
from gpucts_reference.allocator.replays import (
    ALLOCATE,
    DROP_POOL,
    EMPTY_CACHE,
    FREE,
    FREE_RECORDED,
    PIN,
    RESET_PEAKS,
    UNPIN,
    ReplayObservation,
    Round,
    check_accounts,
    check_peaks,
    rows_of,
    settles,
)

MOST_MARKED_BLOCKS = 50_000
MOST_AUDITS = 16


class FoundProblem(Exception):
    """Ends a replay. Its argument is the problem."""


class LiveBlock(NamedTuple):
    tensor: torch.Tensor
    stream: int
    mark: int | None


class Marks:
    """Writes the first and last word of blocks, and reads them as they are freed, without waiting."""

    def __init__(self, requests: int) -> None:
        count = max(1, min(requests, MOST_MARKED_BLOCKS))
        self.share, self.random = count / max(1, requests), Random(0)
        self.written = torch.arange(1, 2 * count + 1).pin_memory().view(torch.uint8).view(-1, 8)
        self.read = torch.zeros(2 * count, dtype=torch.int64).pin_memory().view(torch.uint8).view(-1, 8)
        self.blocks: list[int] = []

    def write(self, block: int, tensor: torch.Tensor) -> int | None:
        """Returns the block's place in the tables, if it is one of those that are marked."""
        mark = 2 * len(self.blocks)
        if mark == len(self.written) or tensor.nbytes < 16 or self.random.random() >= self.share:
            return None
        self.blocks.append(block)
        tensor[:8].copy_(self.written[mark], non_blocking=True)
        tensor[-8:].copy_(self.written[mark + 1], non_blocking=True)
        return mark

    def read_back(self, mark: int, tensor: torch.Tensor) -> None:
        self.read[mark].copy_(tensor[:8], non_blocking=True)
        self.read[mark + 1].copy_(tensor[-8:], non_blocking=True)

    def problems(self) -> Iterator[ReplayProblem]:
        torch.cuda.synchronize()
        read, written = (table.view(torch.int64).view(-1, 2).tolist() for table in (self.read, self.written))
        for block, got, expected in zip(self.blocks, read, written, strict=False):
            if got != expected:
                yield WrongEndsOfBlock(blocks=(block,), got=got, expected=expected)


class PrivatePools:
    """The pools of graphs and MemPools, through the private functions beneath both."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.ever_used = gpu, False
        self.handles: dict[int, Any] = {}

    @contextmanager
    def entered(self, pool: int) -> Iterator[None]:
        api: Any = torch._C
        is_new, self.ever_used = pool not in self.handles, True
        if is_new:
            self.handles[pool] = torch.cuda.graph_pool_handle()
        # The function for the current stream is older, but later releases allow it only in a capture.
        begin = getattr(api, "_cuda_beginAllocateToPool", api._cuda_beginAllocateCurrentStreamToPool)
        begin(self.gpu, handle := self.handles[pool])
        try:
            yield
        finally:
            if hasattr(api, "_cuda_endAllocateToPool"):
                api._cuda_endAllocateToPool(self.gpu, handle)
            elif torch.__version__ >= "2.3":
                api._cuda_endAllocateCurrentStreamToPool(self.gpu, handle)
            else:
                api._cuda_endAllocateCurrentStreamToPool(self.gpu)
            if not is_new:  # each entry takes a reference, and only the first is kept
                api._cuda_releasePool(self.gpu, handle)

    def drop(self, pool: int) -> None:
        if pool in self.handles:
            torch._C._cuda_releasePool(self.gpu, self.handles.pop(pool))


class Replay:
    """A request for a block that is already live is left out, and so is a free of one that is not."""

    def __init__(self, events: torch.Tensor) -> None:
        self.events, self.gpu, self.seen = events, torch.cuda.current_device(), ReplayObservation()
        self.is_native = torch.cuda.get_allocator_backend() == "native"
        self.live: dict[int, LiveBlock] = {}
        self.live_bytes = 0
        self.spans: list[tuple[int, int, int]] = []
        """The start, the end and the number of each live block, in order."""
        self.streams, self.current = {0: torch.cuda.default_stream()}, 0
        self.pools, self.limit = PrivatePools(self.gpu), MemoryLimit(self.gpu)
        self.pinned: dict[int, torch.Tensor] = {}
        self.pinned_addresses: set[int] = set()
        if (events[:, 0] == PIN).any() and hasattr(torch._C, "_host_emptyCache"):
            torch.cuda.synchronize()
            torch._C._host_emptyCache()
        self.marks = Marks(int((events[:, 0] == ALLOCATE).sum()))

    def run(self, rounds: int = 1, limit: int | None = None) -> ReplayObservation:
        """With a `limit`, one more round follows, from an empty cache and under that memory limit."""
        seen = self.seen
        try:
            self.reset_peaks()
            for _ in range(rounds):
                seen.rounds.append(self.play_round())
            self.audit()
            statistics = torch.cuda.memory_stats()
            seen.peak_allocated = statistics["allocated_bytes.all.peak"]
            seen.peak_reserved = statistics["reserved_bytes.all.peak"]
            self.stop_at(check_peaks(seen.peak_live, statistics))
            if rounds > 1 and not settles(seen.rounds):
                exchanged = [each.bytes_exchanged for each in seen.rounds]
                pinned = [each.new_pinned_blocks for each in seen.rounds]
                self.stop_at([NeverSettles(bytes_exchanged=exchanged, new_pinned_blocks=pinned)])
            if limit:
                torch.cuda.empty_cache()
                self.limit.set(limit)
                seen.limited_round = self.play_round()
                self.limit.set(None)
            self.finish()
        except FoundProblem as found:
            (seen.problem,) = found.args
        return seen

    def play_round(self) -> Round:
        before, pinned_before = torch.cuda.memory_stats(), self.pinned_blocks()
        last_audit, is_first = 0, not self.seen.rounds
        for number, (op, block, size, stream, pool) in enumerate(rows_of(self.events), 1):
            self.seen.events_done += 1
            if op == ALLOCATE and block not in self.live:
                self.allocate(block, size, stream, pool)
            elif op in (FREE, FREE_RECORDED) and block in self.live:
                self.free(block, recorded=op == FREE_RECORDED)
            elif op == EMPTY_CACHE:
                torch.cuda.empty_cache()
            elif op == DROP_POOL:
                self.pools.drop(pool)
            elif op == RESET_PEAKS:
                self.reset_peaks()
            elif op == PIN:
                self.pin(block, size)
            elif op == UNPIN and block in self.pinned:
                self.upload_and_unpin(block, stream)
            # An audit takes time for each live block.
            if is_first and number - last_audit > max(len(self.events) // MOST_AUDITS, 4 * len(self.live)):
                self.audit()
                last_audit = number
        grown = {name: count - before[name] for name, count in torch.cuda.memory_stats().items()}
        return Round(
            grown["reserved_bytes.all.allocated"] + grown["reserved_bytes.all.freed"],
            grown["num_device_alloc"] + grown["num_device_free"] if "num_device_alloc" in grown else None,
            self.pinned_blocks() - pinned_before,
            grown["num_alloc_retries"],
        )

    def allocate(self, block: int, size: int, stream: int, pool: int) -> None:
        self.switch_to(stream)
        try:
            if pool and self.is_native:
                with self.pools.entered(pool):
                    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
            else:
                tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.cuda.OutOfMemoryError:
            self.audit()
            if self.limit.bytes:
                self.seen.refused_requests += 1
                return
            self.seen.needs_over = torch.cuda.memory_reserved() + size
            raise
        start, end = span = tensor.data_ptr(), tensor.data_ptr() + size
        place = bisect_left(self.spans, span)
        for other_start, other_end, other in self.spans[max(place - 1, 0) : place + 1]:
            if start < other_end and other_start < end:
                used = other_start, other_end
                self.stop_at([LiveBlockHandedOut(blocks=(block, other), span=span, used=used)])
        self.spans.insert(place, (start, end, block))
        self.live[block] = LiveBlock(tensor, stream, self.marks.write(block, tensor))
        self.live_bytes += size
        self.seen.peak_live = max(self.seen.peak_live, self.live_bytes)

    def free(self, block: int, recorded: bool = False) -> None:
        """Another stream reads a `recorded` block. That is awaited, so the next request can reuse it."""
        tensor, stream, mark = self.live.pop(block)
        del self.spans[bisect_left(self.spans, (tensor.data_ptr(),))]
        self.live_bytes -= tensor.nbytes
        if mark is None:
            return
        self.switch_to(stream)
        if recorded and self.is_native:
            self.switch_to(-1)
            self.streams[-1].wait_stream(self.streams[stream])
            tensor.record_stream(self.streams[-1])
        self.marks.read_back(mark, tensor)
        del tensor
        if self.current == -1:
            self.streams[-1].synchronize()

    def pin(self, block: int, size: int) -> None:
        self.pinned[block] = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self.pinned_addresses.add(self.pinned[block].data_ptr())

    def upload_and_unpin(self, block: int, stream: int) -> None:
        """The upload is awaited, so the next request can always reuse the block."""
        self.switch_to(stream)
        self.pinned.pop(block)[:8].to("cuda", non_blocking=True)
        self.streams[stream].synchronize()

    def pinned_blocks(self) -> int:
        """Counts the pinned blocks made so far, by their addresses if torch has no such statistic."""
        statistics = torch.cuda.host_memory_stats() if hasattr(torch.cuda, "host_memory_stats") else {}
        return int(statistics.get("num_host_alloc", len(self.pinned_addresses)))

    def switch_to(self, stream: int) -> None:
        if stream != self.current:
            if stream not in self.streams:  # torch has 32 streams of each priority
                self.streams[stream] = torch.cuda.Stream(priority=0 if len(self.streams) <= 32 else -1)
            torch.cuda.set_stream(self.streams[stream])
            self.current = stream

    def reset_peaks(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self.seen.peak_live = self.live_bytes if self.is_native else 0

    @without_garbage_collection()
    def audit(self) -> None:
        if self.is_native:
            live = {
                block.tensor.data_ptr(): (block.tensor.nbytes, self.streams[block.stream].cuda_stream)
                for block in self.live.values()
            }
            segments = [segment for segment in all_segments() if segment["device"] == self.gpu]
            self.stop_at(check_accounts(live, segments, torch.cuda.memory_stats()))

    def finish(self) -> None:
        for block in [*self.live]:
            self.free(block)
        self.pinned.clear()
        self.switch_to(0)
        self.stop_at(self.marks.problems())
        torch.cuda.empty_cache()
        self.audit()
        # Private pools keep their memory while they live, and other cases check what follows.
        if self.is_native and not self.pools.ever_used and (reserved := torch.cuda.memory_reserved()):
            self.stop_at([LeftAfterReplay(reserved=reserved)])

    def stop_at(self, problems: Iterable[ReplayProblem]) -> None:
        for problem in problems:
            raise FoundProblem(problem)


def replay(call: Call, host: Host) -> Observation:
    if "backend" in call:
        host.need("async backend")
    select_gpu(call, host)
    allow_most_descriptors()  # some HIP releases hold one for each chunk
    player = Replay(call["events"])
    try:
        seen = player.run(call.get("rounds", 1), call.get("limit"))
    except torch.cuda.OutOfMemoryError:
        seen, (free, _) = player.seen, torch.cuda.mem_get_info()
        is_capped = call["settings"].get("per_process_memory_fraction", 1) < 1
        if "rounds" in call or (
            not is_capped and torch.cuda.memory_reserved() + free > seen.needs_over + 2**30
        ):
            raise  # the harness finds out whether another process had filled the GPU
    if seen.problem or seen.needs_over or player.pools.ever_used:
        host.retire()
    if player.is_native and not seen.problem and not seen.needs_over:
        torch.empty(1, device="cuda")
        seen.segment_kinds = [is_expandable_by_default(player.gpu)]
        torch.cuda.empty_cache()
    return {"replay": seen}


def is_expandable_by_default(gpu: int) -> bool:
    """Some releases give private pools classic segments, whatever the setting."""
    return any(each["is_expandable"] for each in all_segments() if each["device"] == gpu)
