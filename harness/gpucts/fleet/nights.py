"""Sorts report folders into nights, keeping only a few numbers of each run."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from gpucts.fleet import sources
from gpucts.fleet.cost_history import RunCosts
from gpucts.fleet.history import History
from gpucts.fleet.sources import Source
from gpucts.record import CaseResult, RunRecord
from gpucts.reports.coverage import RUN
from gpucts.reports.loading import start_time

ONE_NIGHT = timedelta(hours=12)


def states(cases: Iterable[CaseResult]) -> Counter[str]:
    return Counter(case.state for case in cases)


@dataclass
class Run:
    """One device's night, which may lie in several parts."""

    sources: list[Source]
    work: set[str | int]
    """The ids of its cases and the numbers of its shards, to detect a repeated run."""
    slicing: tuple[int, int] | None
    """The number of shards and their seed."""
    states: Counter[str]
    packed: list[str]
    """Its parts, as `History.packed` returns them."""
    costs: list[RunCosts]

    @classmethod
    def of(cls, source: Source, record: RunRecord, history: History) -> "Run":
        cases = (sys.intern(case.id) for case in record.cases if case.subsystem != RUN)
        slicing = (record.shard[1], record.seed) if record.shard else None
        return cls(
            [source],
            {*cases, *(record.shard or ())[:1]},
            slicing,
            states(record.cases),
            [history.packed(record)],
            [RunCosts.of(source.name, record)],
        )

    @property
    def missing_shards(self) -> int:
        return self.slicing[0] - len(self.sources) if self.slicing else 0

    def completes(self, other: "Run") -> bool:
        return bool(self.slicing == other.slicing and self.work and other.work and not self.work & other.work)


@dataclass
class Night:
    started: datetime | None
    place: Path
    runs: dict[str, Run] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M} UTC" if self.started else str(self.place)

    def absorb(self, other: "Night") -> bool:
        """Adds a folder if it is from the same night and repeats no case. Returns whether it did."""
        if self.started and other.started and abs(self.started - other.started) > ONE_NIGHT:
            return False
        if not all(run.completes(self.runs[name]) for name, run in other.runs.items() if name in self.runs):
            return False
        for name, run in other.runs.items():
            self.add(name, run)
        return True

    def add(self, name: str, run: Run) -> None:
        if (whole := self.runs.setdefault(name, run)) is not run:
            whole.sources += run.sources
            whole.work |= run.work
            whole.states += run.states
            whole.packed += run.packed
            whole.costs += run.costs


def gather(places: Sequence[Path], history: History | None = None) -> list[Night]:
    """Returns the nights, oldest first: by start time if every folder has one, else in the order given."""
    history = history or History()
    folders = [
        _read_folder(place, history) for place in {place.resolve(): place for place in places}.values()
    ]
    if all(folder.started for folder in folders):
        folders.sort(key=lambda folder: str(folder.started))
    nights: list[Night] = []
    for folder in reversed(folders):
        if not nights or not nights[-1].absorb(folder):
            nights.append(folder)
    return nights[::-1]


def _read_folder(place: Path, history: History) -> Night:
    folder, times = Night(None, place), []
    for source in sources.find(place):
        record = source.load().record
        folder.add(source.name, Run.of(source, record, history))
        times.append(start_time(record.started))
    folder.started = max(filter(None, times), default=None)
    return folder
