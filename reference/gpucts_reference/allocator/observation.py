"""What a worker sees of the allocator after each step. None stands for a reading that was not taken."""

from dataclasses import dataclass
from typing import Any, Literal

from gpucts_reference.allocator import LARGE_CHUNK, SMALL_CHUNK
from gpucts_reference.allocator.spans import Span

Outcome = Literal["done", "skipped", "out of memory", "refused", "capture failed", "still capturing"]
"""A step is "refused" if it raises another error than OOM after an injected one."""
SideEffectKind = Literal["current_gpu", "current_stream", "other_gpu_statistics", "pageable"]

TraceEvent = tuple[str, int, int]
"""The action, the address and the size."""
BlockRow = tuple[int, int, int, str]
"""The address, the size, the requested size and the state."""
Figures = tuple[int, int, int, int]
FIGURES = ("current", "peak", "allocated", "freed")
GROWS, SHRINKS = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")
READ_WRITE = 3
"""The driver's access flags."""


@dataclass
class Segment:
    """Streams and pools have the model's numbers, or -1 if the program did not make them."""

    address: int
    size: int
    stream: int
    pool: int | None
    large: bool
    expandable: bool
    blocks: list[BlockRow]
    large_chunk: int = LARGE_CHUNK

    @property
    def span(self) -> Span:
        return self.address, self.address + self.size

    def chunks(self) -> list[Span]:
        """The pieces that can go back to the driver one by one."""
        unit = (self.large_chunk if self.large else SMALL_CHUNK) if self.expandable else self.size
        return [(start, start + unit) for start in range(*self.span, unit)]


@dataclass
class Snapshot:
    trace: list[TraceEvent]
    """Since the snapshot before."""
    segments: list[Segment]
    statistics: dict[str, int]
    figures: dict[str, Figures]
    """Of each statistic that has a peak and running totals."""
    access: dict[int, int | None]
    """The driver's flags at each chunk that was ever mapped, and the next. None if it has no mapping."""
    not_freed: list[Span]
    """Classic segments that torch has just freed, and that the driver still has."""
    listed: dict[int | None, list[int]]
    """By pool, or None for all, the addresses of the segments that the public snapshot functions give."""


@dataclass
class BlockSample:
    """Read by copies, not by a kernel."""

    end: list[int]
    """The last bytes."""
    index: int
    copy: int | None
    item: int | None
    """Word `index`, by a copy and by item(). A block of less than 8 bytes has none."""


@dataclass
class QueuedReading:
    checksum: int | None
    """Of what the work has read."""
    busy_at_start: bool
    busy_at_end: bool
    """Whether the work was still queued as the step began, and as it ended."""


@dataclass
class Contents:
    checksums: dict[int, int]
    """By the name of a block."""
    samples: dict[int, BlockSample]
    pinned_checksums: dict[int, int]


@dataclass
class PinnedStatistics:
    in_use: int
    held: Figures


@dataclass
class Holdings:
    """What torch has taken and not given back, as counted on the other side."""

    driver_bytes: int | None
    reservations: int | None
    pluggable_bytes: int | None
    pinned_blocks: int
    """After the cleanup, those that the driver still knows as pinned."""


@dataclass
class Ending:
    """How a step's lines ended."""

    outcome: Outcome = "done"
    internal_assert: str = ""
    """The message, if one took the place of the error that was due."""
    injected_errors: int = 0
    oom_message: str = ""
    stopped: bool = False
    """The program went no further."""


@dataclass
class PeerView:
    """What the driver says of a block that a second GPU is using. It is asked only of expandable segments."""

    segment_kinds: list[bool]
    access: list[int | None]
    """The second GPU's flags at the block's first and last byte."""
    on_own_gpus: bool
    """The block lies on the GPU under test, and the second GPU's source on that GPU."""


@dataclass
class Results:
    """What a step's own lines have found."""

    copy: list[list[int]] | None = None
    """A whole block, as contents.right_stretches describes it."""
    child_status: int | Literal["a hang"] | None = None
    peer_view: PeerView | None = None
    sizes: tuple[int, int] | None = None
    """Of a tensor and of its storage, after a resize has failed."""
    deleter_calls: list[int] | None = None
    pageable: bool = False
    invalid_capture_succeeded: bool = False


@dataclass
class StepObservation:
    ending: Ending
    addresses: list[int]
    """Of the blocks that the step has allocated."""
    snapshot: Snapshot
    side_effects: list[SideEffectKind]
    pluggable_allocator_errors: list[str]
    pluggable_frees_under_work: int
    """How often it got memory back on which work was still queued."""
    oom_observer_calls: int
    holdings: Holdings
    limit: int | None
    options: dict[str, Any] | None
    queued: list[QueuedReading] | None
    """If the step was followed, or begun, by a wait for the GPU."""
    contents: Contents | None
    pinned_statistics: PinnedStatistics | None
    results: Results


@dataclass
class ProgramObservation:
    row_sums_size: int
    """Of the one block that reading takes. It is allocated at the start."""
    start: StepObservation
    steps: list[StepObservation]
    cleanup: StepObservation | None
    exit_status: int | None
    """If the program ended its process in place of a cleanup."""


@dataclass
class CycleObservation:
    reserved: list[int]
    """After each round."""
    free_blocks: list[list[int]]
    """Their sizes after each round."""
    segment_kinds: list[bool]
    """Whether the segments are expandable."""


@dataclass
class ReleaseObservation:
    fd_counts: list[list[int]]
    """For each round: at its start, and each time that it stops allocating."""
    returned: bool
    """Whether empty_cache gave the GPU a freed block back, beside a live one."""
    segment_kinds: list[bool]


@dataclass
class TransfersObservation:
    backend: str
    segment_kinds: list[bool]
    readings: dict[int, Any]
    """By the number of each step that reads a buffer: its bytes, as an array."""
    left_allocated: int
    left_reserved: int


@dataclass
class PeerObservation:
    view: PeerView
    copy: list[list[int]]
    """What came back, as contents.right_stretches describes it."""


@dataclass
class ChurnObservation:
    """Of threads that allocate and free at the same time."""

    backend: str
    segment_kinds: list[bool]
    live: int
    allocated: int
    """The bytes that the threads left live, and what torch counted then."""
    history: dict[str, Any] | None
    granted: list[bool] | None
    events: list[tuple[int, int]]
    """The address and size of each request, with a size of 0 for a free."""
    untiled: int
    """How often a snapshot showed a segment that its blocks did not fill."""
    left: list[int]
