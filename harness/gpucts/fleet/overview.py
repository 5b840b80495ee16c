"""What the HTML page says of each device's latest run."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpucts.coverage import RUN
from gpucts.fleet import changes, combine
from gpucts.fleet.causes import cause_of
from gpucts.fleet.grouping import group, largest_first
from gpucts.fleet.nights import Night, states
from gpucts.fleet.pictures import Painter, Picture
from gpucts.fleet.sources import REPLAY_LINE, Report
from gpucts.record import CLASS_SEPARATOR, CaseResult, Outcome

BACKENDS = {"cuda": "CUDA", "rocm": "ROCm", "cpu": "CPU"}
OTHER = "other"


def column(case: CaseResult) -> str:
    return OTHER if CLASS_SEPARATOR in case.id else case.subsystem


def _natural(name: str) -> str:
    """Sorts host2 before host10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


@dataclass
class Device:
    name: str
    report: Report
    pictures: dict[str, Picture]
    last_seen: Night | None
    """Set if the latest night has no report of it."""

    @property
    def backend(self) -> str:
        return BACKENDS.get(self.report.record.device.partition("-")[0], OTHER)

    @property
    def card(self) -> str:
        return self.report.record.environment.get("card", "")

    def results(self) -> Iterator["Result"]:
        return (Result(self, case) for case in self.report.record.cases)


@dataclass(frozen=True, slots=True)
class Result:
    device: Device
    case: CaseResult

    @property
    def message(self) -> str:
        return REPLAY_LINE.sub("", self.case.message)

    @property
    def replay(self) -> str | None:
        return self.device.report.replay(self.case)


@dataclass(frozen=True)
class Cell:
    states: Counter[str]
    judged: Counter[str]
    notes: list[str]
    stand_ins: list[str]

    @classmethod
    def of(cls, cases: Sequence[CaseResult]) -> "Cell":
        judged: Counter[str] = Counter()
        for case in cases:
            judged.update(case.judged)
        notes = dict.fromkeys(case.message for case in cases if case.outcome is Outcome.SKIPPED)
        stand_ins = {case.stand_in for case in cases if case.stand_in and case.outcome is not Outcome.SKIPPED}
        return cls(states(cases), judged, list(notes), sorted(stand_ins))


class Overview:
    def __init__(self, nights: Sequence[Night]) -> None:
        self.nights = nights
        self.painter = Painter()
        self.changes: list[changes.Change] = []
        self.devices = [
            self._load(name) for name in sorted({name for night in nights for name in night.runs})
        ]
        order = [*BACKENDS.values(), OTHER]
        self.devices.sort(key=lambda device: (order.index(device.backend), _natural(device.name)))
        self.results = [result for device in self.devices for result in device.results()]
        self.columns = sorted(
            {column(r.case) for r in self.results}, key=lambda name: (name in (RUN, OTHER), name)
        )

    def _load(self, name: str) -> Device:
        *earlier, night = (night for night in self.nights if name in night.runs)
        report = combine.load(night.runs[name].sources)
        current = night is self.nights[-1]
        if len(self.nights) > 1 and current:
            before = combine.load(earlier[-1].runs[name].sources) if earlier else None
            self.changes += changes.between(name, before, report)
        elif not current and night is self.nights[-2]:
            self.changes += changes.between(name, report, None)
        pictures = {title: self.painter.paint(found) for title, found in sorted(report.record.maps.items())}
        report.record.maps.clear()  # the bulk of a record
        return Device(name, report, pictures, None if current else night)

    def row(self, device: Device) -> dict[str, Cell]:
        found = group((column(case), case) for case in device.report.record.cases)
        return {name: Cell.of(cases) for name, cases in found.items()}

    def failures(self) -> dict[str, list[Result]]:
        """By cause. Those with an input to replay come first: the others often follow from them."""
        groups = largest_first(group((cause_of(r.case), r) for r in self.results if r.case.outcome.red))
        return dict(sorted(groups.items(), key=lambda pair: not pair[1][0].case.reproducer))

    def defects(self) -> dict[str, list[Result]]:
        """By witness, those that reproduced first."""
        shown = (Outcome.KNOWN, Outcome.FIXED)
        found = sorted(
            (r for r in self.results if r.case.outcome in shown), key=lambda r: shown.index(r.case.outcome)
        )
        return dict(sorted(group((result.case.id, result) for result in found).items()))

    def maps(self) -> dict[str, dict[str, str]]:
        """A map called "A, B" stands in table A and column B."""
        tables: dict[str, dict[str, str]] = {}
        for name in sorted({name for device in self.devices for name in device.pictures}):
            table, _, heading = name.rpartition(", ")
            tables.setdefault(table, {})[heading] = name
        return tables

    def mapped_devices(self, names: Iterable[str]) -> tuple[list[Device], list[Device]]:
        """One device of each model with any whose map holds a failure, and then the rest."""
        wanted, models = set(names), set()
        first: list[Device] = []
        rest: list[Device] = []
        for device in self.devices:
            if pictures := [picture for name, picture in device.pictures.items() if name in wanted]:
                telling = device.card not in models or any(picture.failed for picture in pictures)
                (first if telling else rest).append(device)
                models.add(device.card)
        return first, rest

    def drawn_defects(self, names: Collection[str]) -> list[str]:
        drawn = [
            device.pictures[name] for device in self.devices for name in names if name in device.pictures
        ]
        return sorted({defect for picture in drawn for defect in picture.defects})
