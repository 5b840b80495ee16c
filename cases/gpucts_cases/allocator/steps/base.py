"""What all of the allocator's steps share."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, TypeVar

from gpucts_cases.kits.steps.lines import for_the_checks, within
from gpucts_cases.kits.steps.step import Between, Creates, Step, Uses
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import rounder_sizes
from gpucts_reference.allocator.model import STREAMS, Effects, Model

Self = TypeVar("Self", bound="AllocatorStep")
Name = Annotated[int, Between(0)]
StreamNumber = Annotated[int, Between(0, STREAMS - 1)]
"""0 is the default stream."""
NewBlock = Annotated[Name, Creates("blocks")]
LiveBlock = Annotated[Name, Uses("blocks")]

WAIT = (
    for_the_checks("row_sums.note_end()"),
    "torch.cuda.synchronize()",
    for_the_checks("row_sums.collect()"),
)
"""The lines that wait for the GPU."""


@dataclass(frozen=True, kw_only=True)
class AllocatorStep(Step[Model, Effects]):
    """A step that cannot run is skipped, as it must be after a request that ran out of memory."""

    feature: ClassVar[str | None] = "programs"
    """What the device must have. Steps with None work on every release that is supported."""
    allowed_in_capture: ClassVar[bool] = False
    """On the thread that is capturing."""
    allowed_beside_capture: ClassVar[bool] = False
    """On another thread."""
    works_from_any_gpu: ClassVar[bool] = False
    """It must act on the GPU under test even while another is current."""
    may_replay: ClassVar[bool] = False
    asks_for_a_block: ClassVar[bool] = False
    """It makes one request, which may run out of memory."""

    current: StreamNumber = 0
    """The stream that is current during the step, unless a capture is open."""

    def take(self, model: Model, failed: bool = False) -> Effects:
        """`failed` says that its lines raised an error which the program asked for."""
        model.number += 1
        if not self.can_run(model):
            return Effects()
        if model.capture and model.capture.mode == "global" and self.thread != model.capture.thread:
            model.capture.disturbed = True
        return self.apply_failed(model) if failed else self.apply(model)

    def apply_failed(self, model: Model) -> Effects:
        """For most steps, a failure leaves the same things live as a success."""
        return self.apply(model)

    def code_after_failure(self, model: Model) -> Iterable[str]:
        """Drops what the step has made before it failed."""
        return (f"{kind}.pop({name}, None)" for kind, name in self.created())

    def objection(self, model: Model) -> str | None:
        """It must not depend on which requests were granted, since a generator cannot know that."""
        if model.capture is None:
            return None
        if self.thread == model.capture.thread:
            allowed = self.allowed_in_capture and self.pool_name is None
            return None if allowed else "it cannot be done in a capture"
        return None if self.allowed_beside_capture else "it cannot be done beside a capture"

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        """The features without which it cannot run. Generators leave out what a device lacks."""
        if self.feature:
            yield self.feature
        if self.pool_name is not None:
            yield pools_for(settings)

    def simpler(self: Self) -> Iterator[Self]:
        yield from super().simpler()
        for size in rounder_sizes(self.bytes_requested or 0):
            yield replace(self, size=size)  # type: ignore[call-arg]

    def in_rounds(self) -> "AllocatorStep | None":
        """The step as it is repeated in a leak check, where nothing is read."""
        return self

    def sized(self) -> Iterator[tuple[str, int]]:
        """The table and the name of the block that gets its `size`, if it has both."""
        for table, field in ("blocks", "block"), ("pinned", "pinned"):
            if self.bytes_requested and hasattr(self, field):
                yield table, getattr(self, field)

    @property
    def pool_name(self) -> int | None:
        """Of the MemPool that the step names, in its field `pool`."""
        return getattr(self, "pool", None)

    @property
    def bytes_requested(self) -> int | None:
        """Its field `size`, if it asks for memory."""
        return getattr(self, "size", None)


def on_stream(stream: int, *lines: str) -> Iterator[str]:
    return within([f"torch.cuda.stream(streams[{stream}])"], lines)


def new_pool(model: Model, name: int, options: str = "") -> Iterator[str]:
    """The lines that make a MemPool, unless it exists."""
    if name not in model.pools:
        yield f"pools[{name}] = torch.cuda.MemPool({options})"
        yield for_the_checks(f"pool_numbers[pools[{name}].id] = {model.number + 1}")
