"""Ordinary programs give the same results whatever watches the allocator, tunes it, or fails beside them.

A workload mixes work, which has results, with neutral steps, which must change nothing. It runs twice, first
without the neutral steps, and the two passes must agree bit for bit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpucts_reference.allocator.problems.memory import IdleMemoryKept, MemoryLeft
from gpucts_reference.allocator.problems.workloads import (
    BufferChanged,
    ReservedBelowLive,
    ResultChanged,
    StateChanged,
)
from gpucts_reference.problems import Problem


@dataclass
class Workload:
    """The model."""

    number: int = 0
    """Of the latest step, from 1."""
    graphs: dict[int, int] = field(default_factory=dict)
    """The bytes that each graph's output takes."""
    replayed: set[int] = field(default_factory=set)
    profiling: bool = False
    history_context: str | None = None
    """For which events the memory history records stacks, if it is on and does."""
    history_full_at: int = 0
    """The largest limit that the history may have reached since it was switched on."""
    situations: set[str] = field(default_factory=set)
    """Those that the regions of known defects can name, and that it has been in."""


@dataclass(frozen=True)
class Work:
    """A step's effects."""

    has_result: bool = False
    graph_bytes: int = 0
    """What the graphs that have been replayed hold afterwards."""


@dataclass
class State:
    """What a neutral step must leave as it is."""

    allocated: int
    random_state: bytes
    current_stream: int
    capturing: bool
    buffer: tuple[tuple[int, ...], int, int]
    """The shape, the address and the storage's size of a tensor that steps fail to resize."""


@dataclass
class WorkObservation:
    same_result: bool | None
    """As in the pass without neutral steps."""
    before: State | None
    after: State | None
    """Around a neutral step."""
    reserved: int


@dataclass
class Leftovers:
    """In bytes."""

    allocated: int
    reserved: int
    in_private_pools: int


@dataclass
class WorkloadObservation:
    steps: list[WorkObservation]
    left: Leftovers | None
    """After the cleanup, if the workload got that far."""


def check_step(work: Work, neutral: bool, seen: WorkObservation) -> Iterator[Problem]:
    if work.has_result and not seen.same_result:
        yield ResultChanged()
    if neutral:
        for part, before in vars(seen.before).items():
            if (after := getattr(seen.after, part)) != before:
                yield (BufferChanged if part == "buffer" else StateChanged)(
                    part=part, before=before, after=after
                )
    if seen.reserved < work.graph_bytes:
        yield ReservedBelowLive(reserved=seen.reserved, live=work.graph_bytes)


def check_cleanup(model: Workload, left: Leftovers) -> Iterator[Problem]:
    if "invalid_capture" in model.situations and left.reserved and not left.allocated:
        only_its_pool = left.reserved == left.in_private_pools
        yield IdleMemoryKept(
            span=(0, left.reserved),
            reserved=left.reserved,
            dropped_pool="graph" if only_its_pool else "",
            pool_of_invalid_capture=only_its_pool,
            stuck_since_invalid_capture=True,
        )
    elif left.allocated or left.reserved:
        yield MemoryLeft(allocated=left.allocated, reserved=left.reserved)
