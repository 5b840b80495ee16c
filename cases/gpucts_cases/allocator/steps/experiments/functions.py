"""Experiments on torch's memory functions, and on where it places blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from gpucts_cases.allocator.steps.experiments.base import Experiment, Size, note
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Between, Whole
from gpucts_reference.allocator import MIB, QUANTUM
from gpucts_reference.allocator.experiments import (
    NO,
    YES,
    Expectations,
    Setup,
    Unspecified,
    at_least,
    exactly,
)

_ALIASES = {"memory_cached": "memory_reserved", "max_memory_cached": "max_memory_reserved"}


@dataclass(frozen=True, kw_only=True)
class ReadFigures(Experiment):
    """Reads the same figures by every function that gives them, before and after a reset of the peaks."""

    on_any_backend = True

    size: Size = 1
    reset: Literal["reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"] = (
        "reset_peak_memory_stats"
    )

    def apply(self, model: Setup) -> Expectations:
        expected: Expectations = {f"{alias} agrees": YES for alias in _ALIASES}
        expected |= {"bytes allocated": at_least(self.size), "summary agrees": YES, "capacity agrees": YES}
        return expected | {"peak before the reset": at_least(self.size), "peak after the reset": NO}

    def code(self, model: Setup) -> Iterator[str]:
        yield "torch.cuda.reset_peak_memory_stats()"
        yield f"block = empty({self.size})"
        yield note("bytes allocated", "torch.cuda.memory_allocated()")
        for alias, name in _ALIASES.items():
            yield note(f"{alias} agrees", f"torch.cuda.{alias}() == torch.cuda.{name}()")
        yield note("summary agrees", "summary_agrees()")
        yield note("capacity agrees", "all(free <= total == capacity() for free, total in memory_infos())")
        yield note("peak before the reset", "torch.cuda.max_memory_allocated()")
        yield "del block"
        yield "torch.cuda.synchronize()"
        yield f"torch.cuda.{self.reset}()"
        yield "torch.cuda.reset_accumulated_memory_stats()"
        yield note("peak after the reset", "torch.cuda.max_memory_allocated()")


@dataclass(frozen=True, kw_only=True)
class HoldMany(Experiment):
    """Holds thousands of blocks at once, as a large model does, and frees them out of order."""

    on_any_backend = True

    count: Annotated[int, Between(2, 20_000)] = 2

    def apply(self, model: Setup) -> Expectations:
        return {
            "bytes allocated": exactly(self.count * QUANTUM),
            "bytes allocated by the kept half": exactly(self.count // 2 * QUANTUM),
            "overlapping blocks": NO,
        }

    def code(self, model: Setup) -> Iterator[str]:
        yield f"blocks = [empty({QUANTUM}) for _ in range({self.count})]"
        yield note("bytes allocated", "torch.cuda.memory_allocated()")
        yield "del blocks[::2]"
        yield note("bytes allocated by the kept half", "torch.cuda.memory_allocated()")
        yield f"blocks += [empty({QUANTUM}) for _ in range({self.count})]"
        yield "addresses = sorted(block.data_ptr() for block in blocks)"
        yield note("overlapping blocks", f"sum(high - low < {QUANTUM} for low, high in pairwise(addresses))")
        yield "del blocks"


@dataclass(frozen=True, kw_only=True)
class BypassCache(Experiment):
    """Allocates while caching is switched off. Each block may be freed under the other setting."""

    features = ("caching_allocator_enable",)

    size: Size = 1

    def apply(self, model: Setup) -> Expectations:
        return {"bytes gained": NO, "contents intact": YES, "still known to the driver": NO}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"cached, reserved = empty({self.size}), torch.cuda.memory_reserved()"
        yield from within(["caching_disabled()"], [f"block = empty({self.size + 4 * MIB})", "del cached"])
        yield "block.record_stream(side)"
        yield note("bytes gained", "torch.cuda.memory_reserved() - reserved")
        yield note("contents intact", "block[-8:].fill_(5).cpu().eq(5).all()")
        yield "address = block.data_ptr()"
        yield "del block"
        yield note("still known to the driver", "driver_of(host).allocation_at(address) is not None")


@dataclass(frozen=True, kw_only=True)
class UsePool(Experiment):
    """Counts the users of a MemPool, and records what it keeps while it lives."""

    features = ("programs", "pools")

    def apply(self, model: Setup) -> Expectations:
        return {
            "users inside": exactly(2),
            "users afterwards": exactly(1),
            "live block is found": YES,
            "freed block is found": NO,
            "keeps idle memory": Unspecified("whether a live MemPool keeps idle memory through empty_cache"),
        }

    def code(self, model: Setup) -> Iterator[str]:
        is_live = "torch._C._cuda_checkPoolLiveAllocations(gpu, pool.id, {address})"
        yield "pool = torch.cuda.MemPool()"
        yield from within(
            ["torch.cuda.use_mem_pool(pool)"],
            ["block = empty(512)", note("users inside", "pool.use_count()")],
        )
        yield note("users afterwards", "pool.use_count()")
        yield "address = block.data_ptr()"
        yield note("live block is found", is_live)
        yield "del block"
        yield note("freed block is found", is_live)
        yield "torch.cuda.empty_cache()"
        yield note("keeps idle memory", "torch.cuda.memory_reserved() > 0")
        yield "del pool"

    def objection(self, model: Setup) -> str | None:
        return (
            "it is for classic segments" if model.settings.expandable_segments else super().objection(model)
        )


@dataclass(frozen=True, kw_only=True)
class PlaceAlike(Experiment):
    """Makes the same requests twice, as two ranks do. Each block must get the same segment and offset."""

    seed: Whole = 0
    against: Literal["another process", "reversed addresses"] = "another process"
    """The second uses pluggable pools, whose segments lie in ascending and in descending order."""

    def apply(self, model: Setup) -> Expectations:
        return {"blocks placed differently": NO}

    def code(self, model: Setup) -> Iterator[str]:
        if self.against == "another process":
            yield f"first, second = placements({self.seed}), placements_elsewhere(host, {self.seed})"
        else:
            yield f"first, second = (placements_in_a_pool(host, {self.seed}, order) for order in (1, -1))"
        yield note("blocks placed differently", "sum(one != other for one, other in zip(first, second))")

    def objection(self, model: Setup) -> str | None:
        if self.against == "another process" and (
            model.changed_options or not model.settings.expandable_segments
        ):
            return "the other process has the first options, and its classic segments may lie in any order"
        return super().objection(model)

    def needs(self) -> Iterator[str]:
        if self.against == "reversed addresses":
            yield from ("programs", "pluggable")


@dataclass(frozen=True, kw_only=True)
class Share(Experiment):
    """Asks for an IPC handle where torch need not give one. That is recorded, and must do no harm."""

    on_any_backend = True
    features = ("sleep",)

    def apply(self, model: Setup) -> Expectations:
        source = "a pluggable pool of virtual memory" if model.native else "cudaMallocAsync"
        return {"shared": Unspecified(f"whether a block from {source} can be shared"), "contents intact": YES}

    def code(self, model: Setup) -> Iterator[str]:
        if model.native:
            yield "pool = torch.cuda.MemPool(virtual_allocator(host))"
        yield from within(["torch.cuda.use_mem_pool(pool)"] if model.native else [], ["block = empty(512)"])
        yield note("shared", "can_be_shared(block.fill_(1))")
        yield note("contents intact", "block.fill_(2).cpu().eq(2).all()")
        yield "del block"
        yield "torch.cuda.ipc_collect()"
        yield "pool = None"


@dataclass(frozen=True, kw_only=True)
class RecordAddressRange(Experiment):
    """Records how much of an expandable block the driver takes for one allocation."""

    def apply(self, model: Setup) -> Expectations:
        return {"MiB": Unspecified("MiB in the driver's address range of an expandable block of 50 MiB")}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"block = empty({50 * MIB})"
        yield note("MiB", "(driver_of(host).allocation_at(block.data_ptr()) or (0, 0))[1] >> 20")
        yield "del block"


@dataclass(frozen=True, kw_only=True)
class FreeInCapture(Experiment):
    """Frees older blocks in a capture, as a destructor may. The graph works, and their memory comes back."""

    on_any_backend = True

    count: Annotated[int, Between(1, 40)] = 1
    streams: Annotated[int, Between(0, 2)] = 0
    """So many other streams are recorded on each."""

    def apply(self, model: Setup) -> Expectations:
        return {"copy intact": YES}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"source, copy, *older = (empty(512).fill_(n) for n in range(1, {3 + self.count}))"
        yield f"for stream in other_streams[:{self.streams}]:"
        yield "    [block.record_stream(stream) for block in older]"
        yield "graph = torch.cuda.CUDAGraph()"
        yield from within(["torch.cuda.graph(graph, stream=side)"], ["older.clear()", "copy.copy_(source)"])
        yield "graph.replay()"
        yield note("copy intact", "copy.cpu().eq(1).all()")
        yield "del source, copy, graph"
        yield "empty(512)  # cudaMallocAsync puts such frees off until the next request"


@dataclass(frozen=True, kw_only=True)
class CopyThroughPeer(Experiment):
    """Copies a block to a second GPU and back."""

    on_any_backend = True
    features = ("peer access",)

    size: Annotated[int, Between(1, 2**26)] = 1

    def apply(self, model: Setup) -> Expectations:
        return {"copy intact": YES}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"block = empty({self.size}).fill_(4).to(host.peer)"
        yield note("copy intact", "block.to(gpu).cpu().eq(4).all()")
        yield "torch.cuda.synchronize(host.peer)"
        yield "del block"
