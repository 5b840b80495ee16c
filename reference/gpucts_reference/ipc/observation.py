"""What the worker sees of processes that share tensors."""

from dataclasses import dataclass

SAMPLE_STRIDE = 1 << 18
"""In words: one sample in every 2 MiB."""


@dataclass
class Reading:
    """A tensor's words: the first by item(), the last by a copy, and the samples and the sum by kernels."""

    first: int
    last: int
    samples: list[int]
    sum: int


@dataclass
class AllocatorState:
    segment_kinds: list[bool]
    """The values of `is_expandable` among its segments."""
    reserved: int
    uncounted: int
    """The bytes of allocated blocks that memory_allocated() leaves out."""
    live: set[tuple[int, int]]
    """The address and the requested size of each block that is not free."""


@dataclass
class ProcessState:
    readings: dict[int, Reading]
    allocator: AllocatorState


@dataclass
class Arrival:
    """The form in which a message's tensor arrived."""

    dtype: str
    shape: list[int]
    strides: list[int]
    """Only of the axes that are longer than 1, since the others may have any stride."""
    offset: int
    class_name: str
    requires_grad: bool
    empty_tensor: tuple[str, list[int], bool] | None
    """Of the empty one in the same message: its dtype, its shape, and whether it is on the same GPU."""
    small_tensors: list[int]
    """The value of each that is on the right GPU."""
    on_its_gpu: bool
    storage_bytes: int
    can_be_sent_on: bool
    keeps_current_stream: bool


@dataclass
class Import:
    arrival: Arrival
    storage_address: int
    earlier_allocations: int
    """How many the reader has ever made."""


@dataclass
class StepObservation:
    """A field is None unless the step's effects call for it."""

    processes: dict[int, ProcessState]
    address: int | None = None
    handle: str | None = None
    imported: Import | None = None
    mapped: tuple[bool, bool] | None = None
    """Whether the driver had a mapping for an import, before and after it was dropped."""
    exit_status: int | None = None


@dataclass
class ProgramObservation:
    steps: list[StepObservation]
    cleanup: StepObservation
    sends_empty_tensors: bool


@dataclass
class RoundsObservation:
    extra_fds: list[int]
    """For each round: how many more the reader has while it holds the tensors than it had before."""
    extra_address_space: list[int]
    capacity: int
    segment_kinds: list[bool]
