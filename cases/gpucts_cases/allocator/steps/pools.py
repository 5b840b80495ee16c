"""Steps on MemPools. A plain pool is made by the first step that names it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from gpucts_cases.allocator.steps.base import WAIT, AllocatorStep, LiveBlock, Name, new_pool, on_stream
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Creates, Uses
from gpucts_cases.kits.steps.threads import NEW_THREAD
from gpucts_reference.allocator.model import REPLAYED, Effects, Model

PoolKind = Literal["use_on_oom", "no_split", "pluggable"]
POOL_KINDS: tuple[PoolKind, ...] = get_args(PoolKind)
LivePool = Annotated[Name, Uses("pools")]


@dataclass(frozen=True, kw_only=True)
class NewPool(AllocatorStep):
    """Makes a MemPool with use_on_oom, with no_split, or over a pluggable allocator."""

    allowed_beside_capture = True

    pool: Annotated[Name, Creates("pools")]
    kind: PoolKind
    no_split: bool = False
    """In addition to its kind."""
    virtual: bool = False
    """The pluggable allocator uses the virtual memory calls, so its memory can sleep."""
    outlives_allocator: bool = False
    """The program keeps no reference to the pluggable allocator."""

    def __post_init__(self) -> None:
        if (self.virtual or self.outlives_allocator) and self.kind != "pluggable":
            raise ValueError("only a pluggable pool has an allocator")

    def apply(self, model: Model) -> Effects:
        model.pool_kinds[number := model.pool_named(self.pool)] = self.kind
        if self.no_split or self.kind == "no_split":
            model.no_split_pools.add(number)
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        allocator = (
            f"pluggable_allocator.for_a_pool(virtual={self.virtual}, kept={not self.outlives_allocator})"
        )
        options = {f"allocator={allocator}" if self.kind == "pluggable" else f"{self.kind}=True"}
        if self.no_split:
            options.add("no_split=True")
        return new_pool(model, self.pool, ", ".join(sorted(options)))

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        yield self.kind
        if self.no_split:
            yield "no_split"
        if self.virtual:
            yield "sleep"
        yield from super().needs(settings)


@dataclass(frozen=True, kw_only=True)
class EnterPool(AllocatorStep):
    """Enters use_mem_pool on the step's thread, and stays inside."""

    allowed_beside_capture = works_from_any_gpu = True

    pool: Name

    def apply(self, model: Model) -> Effects:
        model.entered[self.thread].append(model.pool_named(self.pool))
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        if self.pool not in model.pools:
            yield from within(["torch.cuda.device(gpu)"], new_pool(model, self.pool))
        yield f"enter_pool(entered[{self.thread}], pools[{self.pool}], gpu)"

    def objection(self, model: Model) -> str | None:
        return (
            "its thread would end inside the pool" if self.thread == NEW_THREAD else super().objection(model)
        )


@dataclass(frozen=True, kw_only=True)
class LeavePool(AllocatorStep):
    """Leaves the thread's innermost pool, with `raising` by an exception."""

    allowed_beside_capture = works_from_any_gpu = True

    raising: bool = False

    def can_run(self, model: Model) -> bool:
        return bool(model.entered[self.thread])

    def apply(self, model: Model) -> Effects:
        model.entered[self.thread].pop()
        return Effects(may_release=True, defers_frees=True)

    def code(self, model: Model) -> Iterator[str]:
        yield f"leave_pool(entered[{self.thread}]{', UserError' if self.raising else ''})"


@dataclass(frozen=True, kw_only=True)
class DropPool(AllocatorStep):
    """Drops a MemPool, after its graphs, as torch requires. Its blocks may stay."""

    feature = None
    allowed_beside_capture = works_from_any_gpu = True

    pool: LivePool

    def apply(self, model: Model) -> Effects:
        for name in self._graphs(model):
            del model.graphs[name]
        del model.pools[self.pool]
        return Effects(may_release=True)

    def code(self, model: Model) -> Iterator[str]:
        yield from (f"del graphs[{name}]" for name in self._graphs(model))
        yield f"del pools[{self.pool}]"

    def objection(self, model: Model) -> str | None:
        if model.capture and model.pools.get(self.pool) == model.capture.graph.pool:
            return "a pool must outlive its graphs"
        return super().objection(model)

    def _graphs(self, model: Model) -> list[int]:
        return [name for name, graph in model.graphs.items() if graph.pool == model.pools[self.pool]]


@dataclass(frozen=True, kw_only=True)
class SleepAndWake(AllocatorStep):
    """Unmaps all virtual pools and maps them anew, between a graph's capture and its replay."""

    feature = "sleep"

    block: LiveBlock
    """The graph writes it."""

    def apply(self, model: Model) -> Effects:
        model.blocks[self.block].pattern = REPLAYED + model.number
        return Effects(starts_capture=True, waits_first=True, defers_frees=True)

    def code(self, model: Model) -> Iterator[str]:
        yield from WAIT
        yield "graph = torch.cuda.CUDAGraph()"
        write = f"write(kernels, blocks[{self.block}], {REPLAYED + model.number + 1})"
        yield from on_stream(1, "graph.capture_begin()", write, "graph.capture_end()")
        yield "pluggable_allocator.sleep_and_wake()"
        yield "graph.replay()"
        yield "torch.cuda.synchronize()"
        yield "del graph"

    def objection(self, model: Model) -> str | None:
        if model.may_run_out or model.entered[self.thread]:
            return "its capture needs memory from outside pools"
        return super().objection(model)
