"""Steps on blocks of GPU memory. A block is a tensor of bytes, and holds a pattern that says who wrote it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpucts_cases.allocator.steps.base import (
    AllocatorStep,
    LiveBlock,
    Name,
    NewBlock,
    StreamNumber,
    new_pool,
    on_stream,
)
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Positive
from gpucts_reference.allocator.model import REPLAYED, Block, Copied, Effects, Model, QueuedWork


@dataclass(frozen=True, kw_only=True)
class Allocate(AllocatorStep):
    """Allocates a block on a stream, perhaps in a MemPool, and writes it."""

    feature = None
    allowed_in_capture = allowed_beside_capture = asks_for_a_block = True

    block: NewBlock
    size: Positive
    stream: StreamNumber = 0
    pool: Name | None = None
    raw: bool = False
    """By caching_allocator_alloc, as another library would ask."""
    stream_as_int: bool = False
    """A raw request names its stream by the handle, and not by the object."""
    ones: bool = False
    """By torch.ones, which touches all of it, and not by torch.empty."""
    unwritten: bool = False

    def take(self, model: Model, failed: bool = False) -> Effects:
        if self.raw:
            model.foreign_names.add(self.block)
        return super().take(model, failed)

    def apply(self, model: Model) -> Effects:
        effects = self.apply_failed(model)
        assert effects.request
        effects.allocated.append(block := effects.request)
        model.blocks[self.block] = block
        if capture := model.capture_on(self.stream):
            capture.graph.writes.append(block)
        return effects

    def apply_failed(self, model: Model) -> Effects:
        if self.pool is not None:
            pool: int | None = model.pool_named(self.pool)
        elif capture := model.capture_on(self.stream):
            pool = capture.graph.pool
        else:
            pool = next(reversed(model.entered[self.thread]), None)
        request = Block(self.size, self.stream, pool, model.number, None if self.unwritten else model.number)
        return Effects(request=request, request_names_a_pool=self.pool is not None, may_release=True)

    def code(self, model: Model) -> Iterator[str]:
        request = f"ones({self.size})" if self.ones else f"empty({self.size})"
        if self.raw:
            request = f"raw_block({self.size}, streams[-1], {self.stream_as_int})"
        lines = [f"blocks[{self.block}] = {request}"]
        if self.pool is not None:
            yield from new_pool(model, self.pool)
            lines = [*within([f"torch.cuda.use_mem_pool(pools[{self.pool}])"], lines)]
        if not self.unwritten:
            pattern = model.number + 1 + (REPLAYED if model.capture_on(self.stream) else 0)
            lines.append(f"write(kernels, blocks[{self.block}], {pattern})")
        yield from on_stream(self.stream, *lines)

    def objection(self, model: Model) -> str | None:
        if model.capture and (self.thread == model.capture.thread) != (self.stream in model.capture.streams):
            return "a capture's streams are for its thread, which uses no others"
        return super().objection(model)

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        yield from super().needs(settings)
        if self.raw:
            yield "programs"

    def simpler(self) -> Iterator["Allocate"]:
        """A script is shorter without the write."""
        if not self.unwritten:
            yield replace(self, unwritten=True)
        yield from (other for other in super().simpler() if other.unwritten == self.unwritten)


@dataclass(frozen=True, kw_only=True)
class Write(AllocatorStep):
    """Writes a new pattern to a block, on its own stream."""

    feature = None

    block: LiveBlock

    def apply(self, model: Model) -> Effects:
        model.blocks[self.block].pattern = model.number
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        stream = model.blocks[self.block].stream
        return on_stream(stream, f"write(kernels, blocks[{self.block}], {model.number + 1})")


@dataclass(frozen=True, kw_only=True)
class Read(AllocatorStep):
    """Copies a whole block to the host."""

    feature = None

    block: LiveBlock

    def apply(self, model: Model) -> Effects:
        block = model.blocks[self.block]
        return Effects(copied=Copied(self.block, block.size, block.pattern))

    def code(self, model: Model) -> Iterator[str]:
        yield f"results.copy = stretches(blocks[{self.block}])"

    def in_rounds(self) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Free(AllocatorStep):
    """Frees a block."""

    feature = None
    allowed_in_capture = allowed_beside_capture = works_from_any_gpu = True

    block: LiveBlock

    def apply(self, model: Model) -> Effects:
        return Effects(freed=[model.blocks.pop(self.block)])

    def code(self, model: Model) -> Iterator[str]:
        return _as_inside_torch_cuda_graph(model, self.thread, f"del blocks[{self.block}]")


@dataclass(frozen=True, kw_only=True)
class RecordStream(AllocatorStep):
    """Tells the allocator that another stream uses a block."""

    feature = None
    allowed_in_capture = allowed_beside_capture = works_from_any_gpu = True

    block: LiveBlock
    stream: StreamNumber = 0
    through_view: bool = False
    """By a view of the block's last byte."""

    def apply(self, model: Model) -> Effects:
        block = model.blocks[self.block]
        block.recorded |= {self.stream} - {block.stream}
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        tensor = f"blocks[{self.block}][-1:]" if self.through_view else f"blocks[{self.block}]"
        return _as_inside_torch_cuda_graph(
            model, self.thread, f"{tensor}.record_stream(streams[{self.stream}])"
        )

    def objection(self, model: Model) -> str | None:
        if self.block in model.foreign_names:
            return "a stream cannot be recorded on a block whose name has been that of foreign memory"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class FreeBusy(RecordStream):
    """Frees a block while a kernel that will read it is still queued on a stream, which it records first."""

    allowed_in_capture = allowed_beside_capture = works_from_any_gpu = False

    def apply(self, model: Model) -> Effects:
        super().apply(model)
        block = model.blocks.pop(self.block)
        return Effects(freed=[block], queued=QueuedWork(block, self.block, self.stream, "checksum"))

    def code(self, model: Model) -> Iterator[str]:
        yield from on_stream(self.stream, f"row_sums.queue_checksum({self.block}, blocks[{self.block}])")
        if (
            self.stream not in model.blocks[self.block].recorded
        ):  # a second call would make up for a lost first
            yield from super().code(model)
        yield f"del blocks[{self.block}]"


@dataclass(frozen=True, kw_only=True)
class EmptyCache(AllocatorStep):
    """Returns unused cached memory to the driver, and with `host` the pinned memory too."""

    feature = None
    allowed_beside_capture = works_from_any_gpu = True

    api: Literal["cuda", "accelerator"] = "cuda"
    host: bool = False

    def apply(self, model: Model) -> Effects:
        return Effects(empties_cache=True, may_release=True)

    def code(self, model: Model) -> Iterator[str]:
        if self.host:
            yield "torch._C._host_emptyCache()"
        yield f"torch.{self.api}.empty_cache()"

    def objection(self, model: Model) -> str | None:
        return "it waits for the GPU" if self.host and model.capture else super().objection(model)

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        if self.host or self.api != "cuda":
            yield "programs"


def _as_inside_torch_cuda_graph(model: Model, thread: int, line: str) -> Iterator[str]:
    """That context makes the capture's stream current on its thread."""
    if model.capture and model.capture.thread == thread:
        yield from on_stream(model.capture.streams[0], line)
    else:
        yield line
