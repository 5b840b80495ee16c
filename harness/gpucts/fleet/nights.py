"""Sorts report folders into nights, keeping only a few numbers of each run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpucts.fleet import sources
from gpucts.fleet.sources import Source
from gpucts.record import CaseResult, RunRecord

_ONE_NIGHT = timedelta(hours=12)


def states(cases: Iterable[CaseResult]) -> Counter[str]:
    return Counter("failed" if case.outcome.red else str(case.outcome) for case in cases)


@dataclass
class Run:
    """One device's night, which may lie in several shards."""

    sources: list[Source]
    shards: set[int]
    slicing: tuple[int, int] | None
    """The number of shards and their seed."""
    states: Counter[str]

    @classmethod
    def of(cls, source: Source, record: RunRecord) -> "Run":
        if record.shard:
            return cls([source], {record.shard[0]}, (record.shard[1], record.seed), states(record.cases))
        return cls([source], set(), None, states(record.cases))

    def completes(self, other: "Run") -> bool:
        return self.slicing is not None and self.slicing == other.slicing and not self.shards & other.shards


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
            ours = self.runs.setdefault(name, run)
            if ours is not run:
                ours.sources += run.sources
                ours.shards |= run.shards
                ours.states += run.states
        return True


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
        run = folder.runs.setdefault(source.name, Run.of(source, record))
        if source not in run.sources:
            run.sources.append(source)
            run.states += states(record.cases)
        if record.started:
            time = datetime.fromisoformat(record.started)
            times.append(time.replace(tzinfo=UTC) - (time.utcoffset() or timedelta()))
    folder.started = max(times, default=None)
    return folder
