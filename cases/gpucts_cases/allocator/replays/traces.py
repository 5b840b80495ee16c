"""Turns a job's snapshot into the inputs that replay it in each mode."""

import hashlib
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from gpucts.errors import BadInput
from gpucts.host import Call
from gpucts.util.text import sized
from gpucts_cases.allocator.generate.options import own_text, parse_options
from gpucts_cases.allocator.replays.snapshots import EarlierSegment, GpuHistory, Job, read_snapshot
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import QUANTUM, SMALL_CHUNK, SMALL_LIMIT, Settings
from gpucts_reference.allocator.replays import ALLOCATE, FREE, RESET_PEAKS, Event

_MOST_EARLIER_BYTES = 2**40
_FIRST_FILLER = 10**7
"""Above the numbers of the job's own blocks."""


@dataclass(frozen=True)
class Trace:
    """A job in one mode. Every process of a run gets a copy, so the events are compressed."""

    options: str
    packed_calls: list[Call]
    """One for each of the job's GPUs."""

    def calls(self, options: dict[str, Any]) -> Iterator[Call]:
        settings = MODES["classic"] | options
        backend = {"backend": settings.pop("backend")} if "backend" in settings else {}
        for call in self.packed_calls:
            events = np.frombuffer(b"".join(map(zlib.decompress, call["events"])), np.int64).reshape(-1, 5)
            yield call | backend | {"settings": settings, "events": events}


def read_trace(path: Path) -> dict[str, Trace]:
    """Returns the job by mode. The mode own_settings exists only if this run or the job has set an option."""
    job = read_snapshot(path)
    if any(
        sum(each.end - each.start for each in h.earlier_segments) > _MOST_EARLIER_BYTES for h in job.histories
    ):
        raise BadInput(f"{path}: a GPU's segments take more than the limit of {sized(_MOST_EARLIER_BYTES)}")
    recorded = job.options
    if (
        job.expandable and "expandable_segments" not in recorded
    ):  # a snapshot has only the last text that was set
        recorded = f"expandable_segments:True,{recorded}".rstrip(",")
    modes = {"classic": "expandable_segments:False", "expandable": "expandable_segments:True"}
    if own := own_text(()) or (job.options and recorded):
        modes["own_settings"] = own
    packed = [zlib.compress(history.events.tobytes(), 1) for history in job.histories]
    return {
        mode: Trace(options, [*_packed_calls(job, packed, _settings_if_same(options, recorded))])
        for mode, options in modes.items()
    }


def _settings_if_same(options: str, recorded: str) -> Settings | None:
    with suppress(ValueError):
        settings = MODES["classic"] | parse_options(options)
        if "backend" not in settings and settings == MODES["classic"] | parse_options(recorded):
            return Settings(**settings)
    return None


def _packed_calls(job: Job, packed: list[bytes], own_settings: Settings | None) -> Iterator[Call]:
    """The job's cache is rebuilt only under its own settings. Under others it would have been another."""
    for history, events in zip(job.histories, packed, strict=True):
        requests = [block.request for block in history.earlier_blocks]
        start = [*_CacheBuilder(history, own_settings).events()] if own_settings else requests
        if start:
            start.append((RESET_PEAKS, 0, 0, 0, 0))
        digest = hashlib.sha256(np.array(requests, np.int64).tobytes() + history.events.tobytes())
        yield {
            "events": [zlib.compress(np.array(start, np.int64).tobytes(), 1), events],
            "digest": f"{digest.hexdigest()[:16]}-{history.gpu}",
            "recorded_peak": history.peak_reserved,
            **({"gpu": history.gpu} if len(job.histories) > 1 else {}),
        }


class _CacheBuilder:
    """Rebuilds the segments that the job had when its history began, with each block in its place.

    Fillers take the gaps until all segments are built, so that each request finds only one free block.
    """

    def __init__(self, history: GpuHistory, settings: Settings) -> None:
        self._segments, self._settings = history.earlier_segments, settings
        self._unplaced = [*history.earlier_blocks]
        self._numbers = count(_FIRST_FILLER)

    def events(self) -> Iterator[Event]:
        fillers: list[Event] = []
        # Drivers hand out falling addresses, and the allocator prefers the lower of two equal blocks.
        for segment in self._joined() if self._settings.expandable_segments else reversed(self._segments):
            if not self._settings.expandable_segments and not segment.is_small:
                yield (whole := self._filler(segment.end - segment.start, segment))
                yield FREE, *whole[1:]
            for request in self._contents(segment):
                yield request
                if request[1] >= _FIRST_FILLER:
                    fillers.append(request)
        yield from (block.request for block in self._unplaced)
        yield from ((FREE, *filler[1:]) for filler in fillers)

    def _joined(self) -> list[EarlierSegment]:
        """Joins the adjacent parts of each expandable segment, since a block may lie across them."""
        runs: list[EarlierSegment] = []
        for part in self._segments:
            if runs and (runs[-1].end, runs[-1].stream, runs[-1].pool) == (
                part.start,
                part.stream,
                part.pool,
            ):
                runs[-1] = runs[-1]._replace(end=part.end, is_small=runs[-1].is_small or part.is_small)
            else:
                runs.append(part)
        return runs

    def _contents(self, segment: EarlierSegment) -> Iterator[Event]:
        first, last = (bisect_left(self._unplaced, (edge,)) for edge in (segment.start, segment.end))
        blocks, self._unplaced[first:last] = self._unplaced[first:last], []
        position = segment.start
        for address, request in blocks:
            yield from self._fillers(address - position, segment)
            yield request
            position = address + self._settings.rounded(request[2])
        yield from self._fillers(segment.end - position, segment)

    def _fillers(self, gap: int, segment: EarlierSegment) -> Iterator[Event]:
        """A request of up to 1 MiB goes to a small segment, so a gap that short in a large one stays."""
        while gap >= (QUANTUM if segment.is_small else SMALL_LIMIT + 1):
            size = min(gap, SMALL_LIMIT) if segment.is_small else gap
            if (rounded := self._settings.rounded(size)) > gap:  # by roundup_power2_divisions
                size = rounded = 1 << size.bit_length() - 1
            if not segment.is_small and size < min(gap, SMALL_CHUNK):
                return
            yield self._filler(size, segment)
            gap -= rounded

    def _filler(self, size: int, segment: EarlierSegment) -> Event:
        return ALLOCATE, next(self._numbers), size, segment.stream, segment.pool
