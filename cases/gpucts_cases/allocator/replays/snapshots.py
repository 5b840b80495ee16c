"""Reads a file from torch.cuda.memory._dump_snapshot, and works out what the job asked of each GPU."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucts.errors import BadInput
from gpucts.repro.validation import validated
from gpucts.util.text import sized
from gpucts_cases.allocator.replays.pickles import load_plain
from gpucts_reference.allocator import OWN_SEGMENT
from gpucts_reference.allocator.observation import GROWS, SHRINKS
from gpucts_reference.allocator.replays import ALLOCATE, DROP_POOL, EMPTY_CACHE, FREE, FREE_RECORDED, Event
from gpucts_reference.allocator.spans import Span

MOST_EVENTS = 3_000_000
MOST_BYTES = 4 * 2**30
_MOST_OBJECTS = 10 * MOST_EVENTS
_MOST_BLOCKS = 1_000_000
_LARGEST_REQUEST = 2**42
_RECORD = (
    "Call torch.cuda.memory._record_memory_history() when the job starts, "
    "and torch.cuda.memory._dump_snapshot(FILE) while the history is still on"
)
_SHORTEN = "Record fewer steps, or pass max_entries or context=None to _record_memory_history"

_Whole = Annotated[int, msgspec.Meta(ge=0)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=_LARGEST_REQUEST)]
_PoolId = tuple[int, int]
_DEFAULT_POOL = (0, 0)


class _Entry(msgspec.Struct, gc=False):
    action: str
    addr: _Whole = 0
    size: _Whole = 0
    stream: int = 0
    pool_id: _PoolId | None = None
    """Older releases leave it out."""


class _Block(msgspec.Struct, gc=False):
    size: _Bytes
    state: str
    requested_size: _Bytes = 0


class _Segment(msgspec.Struct):
    address: _Whole
    total_size: _Bytes
    blocks: list[_Block]
    device: int = 0
    stream: int = 0
    segment_type: str = "large"
    segment_pool_id: _PoolId = _DEFAULT_POOL
    is_expandable: bool = False


class _Options(msgspec.Struct):
    text: str = msgspec.field(name="PYTORCH_CUDA_ALLOC_CONF", default="")
    expandable_segments: bool = False


class _Snapshot(msgspec.Struct):
    segments: list[Any] = []
    device_traces: list[Any] = []
    allocator_settings: _Options = msgspec.field(default_factory=_Options)


_KEYS = {
    key for kind in (_Entry, _Block, _Segment, _Options, _Snapshot) for key in kind.__struct_encode_fields__
}


class EarlierBlock(NamedTuple):
    """A block that was live when the history began."""

    address: int
    request: Event


class EarlierSegment(NamedTuple):
    """A range that was reserved when the history began."""

    start: int
    end: int
    stream: int
    pool: int
    is_small: bool


@dataclass
class GpuHistory:
    gpu: int
    events: NDArray[np.int64]
    earlier_blocks: list[EarlierBlock]
    earlier_segments: list[EarlierSegment]
    peak_reserved: int
    """That of the job itself, within the history."""


@dataclass
class Job:
    histories: list[GpuHistory] = field(default_factory=list)
    options: str = ""
    """The job's PYTORCH_CUDA_ALLOC_CONF, which snapshots have from torch 2.3 on."""
    expandable: bool = False


def read_snapshot(path: Path) -> Job:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MOST_BYTES:
                raise BadInput(f"larger than the limit of {sized(MOST_BYTES)}. {_SHORTEN}")
            return _job_in(load_plain(file, _KEYS, _MOST_OBJECTS))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _job_in(data: Any) -> Job:
    if isinstance(data, list):  # from torch.cuda.memory_snapshot()
        data = {"segments": data}
    if not isinstance(data, dict) or not data.keys() & {"segments", "device_traces"}:
        raise BadInput(f"not a memory snapshot, since it has neither segments nor device_traces. {_RECORD}")
    snapshot = validated(data, _Snapshot, "")
    # Counted before they are converted, since a pickle can hold one long list many times.
    if _total_length(snapshot.device_traces) > MOST_EVENTS:
        raise BadInput(f"more than the limit of {MOST_EVENTS:,} events. {_SHORTEN}")
    block_lists = [each.get("blocks") for each in snapshot.segments if isinstance(each, dict)]
    if max(len(block_lists), _total_length(block_lists)) > _MOST_BLOCKS:
        raise BadInput(f"its segments have more than the limit of {_MOST_BLOCKS:,} blocks")
    segments = validated(snapshot.segments, list[_Segment], "segments")
    options = snapshot.allocator_settings
    job = Job([], options.text, options.expandable_segments or any(each.is_expandable for each in segments))
    for gpu, trace in enumerate(snapshot.device_traces):
        if trace and (entries := validated(trace, list[_Entry], f"device_traces[{gpu}]")):
            job.expandable |= any(entry.action == "segment_map" for entry in entries)
            if any(entry.action == "alloc" and entry.size for entry in entries):
                own = [segment for segment in segments if segment.device == gpu]
                job.histories.append(_HistoryReader(gpu, entries, own).read())
    if not job.histories:
        raise BadInput(f"the snapshot has no history of allocations. {_RECORD}")
    return job


def _total_length(lists: list[Any]) -> int:
    return sum(len(each) for each in lists if isinstance(each, list | tuple))


class _Ranges:
    """A set of addresses that only grows."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, start: int, end: int) -> list[Span]:
        """Returns the parts of this range that are new."""
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        pieces = [*pairwise([start, *self._edges[first:last], end])][first % 2 :: 2]
        edges = [] if first % 2 else [start]
        self._edges[first:last] = edges if last % 2 else [*edges, end]
        return [(low, high) for low, high in pieces if low < high]


class _HistoryReader:
    """A history may begin at any point of the job. What existed then is what it frees, or never mentions."""

    def __init__(self, gpu: int, entries: list[_Entry], segments: list[_Segment]) -> None:
        self._gpu, self._entries = gpu, entries
        self._segments = sorted(segments, key=lambda segment: segment.address)
        self._starts = [segment.address for segment in self._segments]
        self._streams, self._pools = {0: 0}, {_DEFAULT_POOL: 0}
        self._events: list[Event] = []
        self._live: dict[int, Event] = {}
        """By address, the request of each live block."""
        self._mentioned: set[int] = set()
        self._earlier_blocks: list[EarlierBlock] = []
        self._earlier_segments: list[EarlierSegment] = []
        self._changed = _Ranges()
        self._blocks = 0
        self._made_at = {
            entry.addr: at for at, entry in enumerate(entries) if entry.action == "segment_alloc"
        }

    def read(self) -> GpuHistory:
        # skip_actions can leave out either entry of a free.
        has_completions = any(entry.action == "free_completed" for entry in self._entries)
        freeing = "free_completed" if has_completions else "free_requested"
        growth, awaiting = [0], dict[int, int]()
        for at, entry in enumerate(self._entries):
            if entry.action in ("alloc", freeing, *GROWS, *SHRINKS) and entry.size > _LARGEST_REQUEST:
                raise BadInput(f"{self._place(at)} is larger than the limit of {sized(_LARGEST_REQUEST)}")
            if entry.action == "alloc" and entry.size:
                self._allocate(at, entry)
            elif entry.action == freeing and entry.size:
                self._free(at, entry, was_delayed=awaiting.pop(entry.addr, at) < at - 1)
            elif entry.action == "free_requested":
                awaiting[entry.addr] = at
            elif entry.action in GROWS:
                self._changed.add(entry.addr, entry.addr + entry.size)
                growth.append(entry.size)
            elif entry.action in SHRINKS:
                self._release(at, entry)
                growth.append(-entry.size)
        self._add_unmentioned()
        peak = sum(each.end - each.start for each in self._earlier_segments) + max(accumulate(growth))
        events = np.array(self._with_dropped_pools(), np.int64)
        return GpuHistory(
            self._gpu, events, sorted(self._earlier_blocks), sorted(self._earlier_segments), peak
        )

    def _place(self, at: int) -> str:
        return f"device_traces[{self._gpu}][{at}]"

    def _allocate(self, at: int, entry: _Entry) -> None:
        if entry.addr in self._live:
            raise BadInput(
                f"{self._place(at)} allocates at {entry.addr:#x}, where a block is still live. "
                "The history lacks frees; record it without skip_actions"
            )
        self._mentioned.add(entry.addr)
        self._live[entry.addr] = self._request(entry.size, entry.stream, self._pool_of(at, entry))
        self._events.append(self._live[entry.addr])

    def _free(self, at: int, entry: _Entry, was_delayed: bool) -> None:
        """A block that other streams use is freed where the job got it back, so timing plays no part."""
        if entry.addr not in self._mentioned:
            self._mentioned.add(entry.addr)
            self._live[entry.addr] = self._request(entry.size, entry.stream, self._pool_of(at, entry))
            self._earlier_blocks.append(EarlierBlock(entry.addr, self._live[entry.addr]))
        if request := self._live.pop(entry.addr, None):
            self._events.append((FREE_RECORDED if was_delayed else FREE, *request[1:]))

    def _release(self, at: int, entry: _Entry) -> None:
        """A history does not say why memory was released. Every reason is replayed as empty_cache."""
        if not self._events or self._events[-1][0] != EMPTY_CACHE:
            self._events.append((EMPTY_CACHE, 0, 0, 0, 0))
        for span in self._changed.add(entry.addr, entry.addr + entry.size):
            self._add_earlier_segment(span, entry.stream, self._pool_of(at, entry), entry.size < OWN_SEGMENT)

    def _add_unmentioned(self) -> None:
        for segment in self._segments:
            stream, pool, address = segment.stream, segment.segment_pool_id, segment.address
            for span in self._changed.add(address, address + segment.total_size):
                self._add_earlier_segment(span, stream, pool, segment.segment_type == "small")
            for block in segment.blocks:
                if block.state != "inactive" and block.size and address not in self._mentioned:
                    request = self._request(block.requested_size or block.size, stream, pool)
                    self._earlier_blocks.append(EarlierBlock(address, request))
                address += block.size

    def _add_earlier_segment(self, span: Span, stream: int, pool: _PoolId, is_small: bool) -> None:
        self._earlier_segments.append(EarlierSegment(*span, *self._numbers_of(stream, pool), is_small))

    def _request(self, size: int, stream: int, pool: _PoolId) -> Event:
        self._blocks += 1
        return ALLOCATE, self._blocks - 1, size, *self._numbers_of(stream, pool)

    def _numbers_of(self, stream: int, pool: _PoolId) -> tuple[int, int]:
        streams, pools = self._streams, self._pools
        return streams.setdefault(stream, len(streams)), pools.setdefault(pool, len(pools))

    def _pool_of(self, at: int, entry: _Entry) -> _PoolId:
        """If the entry does not say, the pool is that of its segment, if this still exists at the end."""
        if entry.pool_id is not None:
            return entry.pool_id
        if place := bisect_right(self._starts, entry.addr):
            segment = self._segments[place - 1]
            is_inside = entry.addr < segment.address + segment.total_size
            if is_inside and self._made_at.get(segment.address, -1) < at:
                return segment.segment_pool_id
        return _DEFAULT_POOL

    def _with_dropped_pools(self) -> list[Event]:
        """A pool that has no segment at the end is dropped after its last free."""
        gone = {*self._pools.values()} - {
            0,
            *(self._pools.get(each.segment_pool_id) for each in self._segments),
        }
        gone -= {request[-1] for request in self._live.values()}
        last_uses = {event[-1]: at for at, event in enumerate(self._events) if event[-1] in gone}

        def events() -> Iterator[Event]:
            for at, event in enumerate(self._events):
                yield event
                if last_uses.get(event[-1]) == at:
                    yield DROP_POOL, 0, 0, 0, event[-1]

        return [*events()]
