"""Sorts report folders into nights, keeping only a few numbers of each run."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpucts import summary
from gpucts.coverage import RUN
from gpucts.fleet import sources
from gpucts.fleet.sources import Source
from gpucts.record import CaseResult, RunRecord

_ONE_NIGHT = timedelta(hours=12)


def states(cases: Iterable[CaseResult]) -> Counter[str]:
    return Counter(map(summary.column, cases))


@dataclass
class Run:
    """One device's night, which may lie in several parts."""

    sources: list[Source]
    cases: frozenset[str]
    slicing: tuple[int, int] | None
    """The number of shards and their seed."""
    shards: frozenset[int]
    states: Counter[str]

    @classmethod
    def of(cls, source: Source, record: RunRecord) -> "Run":
        cases = frozenset(sys.intern(case.id) for case in record.cases if case.subsystem != RUN)
        slicing = (record.shard[1], record.seed) if record.shard else None
        return cls([source], cases, slicing, frozenset((record.shard or ())[:1]), states(record.cases))

    def completes(self, other: "Run") -> bool:
        if self.slicing != other.slicing or self.shards & other.shards or self.cases & other.cases:
            return False
        return bool(self.slicing or (self.cases and other.cases))

    def add(self, other: "Run") -> None:
        self.sources += other.sources
        self.cases |= other.cases
        self.shards |= other.shards
        self.states += other.states


@dataclass
class Night:
    started: datetime | None
    place: Path
    runs: dict[str, Run] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M} UTC" if self.started else str(self.place)

    def absorb(self, other: "Night") -> bool:
        """Takes in a folder of about the same time that repeats none of this night's work."""
        if self.started and other.started and abs(self.started - other.started) > _ONE_NIGHT:
            return False
        if not all(run.completes(self.runs[name]) for name, run in other.runs.items() if name in self.runs):
            return False
        for name, run in other.runs.items():
            self.add(name, run)
        return True

    def add(self, name: str, run: Run) -> None:
        if self.runs.setdefault(name, run) is not run:
            self.runs[name].add(run)


def gather(places: Sequence[Path]) -> list[Night]:
    """Oldest first: by start time if every folder has one, else in the order given."""
    folders = [_survey(place) for place in {place.resolve(): place for place in places}.values()]
    if all(folder.started for folder in folders):
        folders.sort(key=lambda folder: str(folder.started))
    nights: list[Night] = []
    for folder in reversed(folders):
        if not nights or not nights[-1].absorb(folder):
            nights.append(folder)
    return nights[::-1]


def _survey(place: Path) -> Night:
    folder, times = Night(None, place), []
    for source in sources.find(place):
        record = source.load().record
        folder.add(source.name, Run.of(source, record))
        with suppress(ValueError, OverflowError):  # some producers give no time, or the year 1
            time = datetime.fromisoformat(record.started)
            times.append(time.replace(tzinfo=UTC) - (time.utcoffset() or timedelta()))
    folder.started = max(times, default=None)
    return folder
