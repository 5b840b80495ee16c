"""Steps on blocks of pinned host memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from gpucts_cases.allocator.steps.base import AllocatorStep, Name, StreamNumber, on_stream
from gpucts_cases.kits.steps.lines import for_the_checks, indented
from gpucts_cases.kits.steps.step import Between, Creates, Uses
from gpucts_reference.allocator import SMALL_CHUNK
from gpucts_reference.allocator.model import Block, Effects, Model, QueuedWork

LivePinned = Annotated[Name, Uses("pinned")]


@dataclass(frozen=True, kw_only=True)
class Pin(AllocatorStep):
    """Allocates a pinned block, and writes it."""

    allowed_beside_capture = True

    pinned: Annotated[Name, Creates("pinned")]
    size: Annotated[int, Between(8, 2**30)]
    after_writing: bool = False
    """By pin_memory() on a pageable tensor, as a data loader pins a batch. Not while a capture is open."""

    def apply(self, model: Model) -> Effects:
        block = model.pinned[self.pinned] = Block(self.size, 0, None, model.number, model.number)
        return Effects(pinned=block)

    def apply_failed(self, model: Model) -> Effects:
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        block, at_once = f"pinned[{self.pinned}]", not self.after_writing or model.capture is not None
        yield f"{block} = torch.empty({self.size}, dtype=torch.uint8, pin_memory={at_once})"
        yield f"write(host_kernels, {block}, {model.number + 1})"
        if not at_once:
            yield f"{block} = {block}.pin_memory()"
        if self.size > SMALL_CHUNK // 4:  # the driver may keep a smaller one's pages for other uses
            yield for_the_checks(f"pinned_addresses.add({block}.data_ptr())")
        if model.capture is None:
            yield for_the_checks(f"results.pageable = not {block}.is_pinned()")

    def in_rounds(self) -> "Pin":
        """Pageable tensors would fragment the heap, which looks like a leak."""
        return replace(self, after_writing=False)


@dataclass(frozen=True, kw_only=True)
class Upload(AllocatorStep):
    """Copies a pinned block's last word to the GPU on a stream, wipes it, and copies it back."""

    pinned: LivePinned
    stream: StreamNumber = 0

    def apply(self, model: Model) -> Effects:
        model.pinned[self.pinned].recorded.add(self.stream)
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        return on_stream(self.stream, f"row_sums.round_trip({self.pinned}, pinned[{self.pinned}])")


@dataclass(frozen=True, kw_only=True)
class Unpin(AllocatorStep):
    """Frees a pinned block."""

    allowed_beside_capture = works_from_any_gpu = True

    pinned: LivePinned

    def apply(self, model: Model) -> Effects:
        return Effects(unpinned=model.pinned.pop(self.pinned))

    def code(self, model: Model) -> Iterator[str]:
        yield f"del pinned[{self.pinned}]"


@dataclass(frozen=True, kw_only=True)
class UnpinBusy(AllocatorStep):
    """Frees a pinned block while a copy from it, or to it, is still queued on a stream."""

    pinned: LivePinned
    stream: StreamNumber = 0
    copy: Literal["upload", "download"]

    def apply(self, model: Model) -> Effects:
        return Effects(queued=QueuedWork(model.pinned.pop(self.pinned), self.pinned, self.stream, self.copy))

    def code(self, model: Model) -> Iterator[str]:
        return on_stream(
            self.stream, f"row_sums.queue_copy({self.pinned}, pinned.pop({self.pinned}), {self.copy!r})"
        )


@dataclass(frozen=True, kw_only=True)
class Prefetch(AllocatorStep):
    """Pins, uploads and frees batches one at a time, perhaps while an older one awaits a busy stream."""

    feature = "pinned statistics"

    batch: Annotated[int, Between(8, 2**22)]
    count: Annotated[int, Between(1, 64)]
    stream: StreamNumber = 0
    slow_stream: StreamNumber | None = None

    def __post_init__(self) -> None:
        if self.stream == self.slow_stream:
            raise ValueError("the slow upload needs another stream")

    def apply(self, model: Model) -> Effects:
        return Effects(prefetched=self.batch, behind_another_stream=self.slow_stream is not None)

    def code(self, model: Model) -> Iterator[str]:
        upload = "sums[-8:].copy_(batch[:8], non_blocking=True)"
        pin = "batch = torch.empty({}, dtype=torch.uint8, pin_memory=True)"
        if self.slow_stream is not None:  # the slow work comes second, since streams may share a copy engine
            yield from on_stream(
                self.slow_stream, pin.format(8), upload, "keep_busy(8 * BUSY_CYCLES)", "del batch"
            )
        lines = pin.format(self.batch), upload, "del batch", f"streams[{self.stream}].synchronize()"
        yield f"for _ in range({self.count}):"
        yield from indented(on_stream(self.stream, *lines))

    def objection(self, model: Model) -> str | None:
        return "it would fail half way" if model.injection else super().objection(model)

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        yield "programs"
        yield from super().needs(settings)
