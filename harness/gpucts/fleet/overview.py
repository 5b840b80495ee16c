"""What the HTML page says of each device's latest run."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from gpucts.fleet import changes, combine, summary
from gpucts.fleet.nights import Night, states
from gpucts.fleet.pictures import Painter, Picture
from gpucts.fleet.scope import Scope
from gpucts.fleet.sources import Report
from gpucts.fleet.upgrade import Upgrade, are_two_builds
from gpucts.known import recorded
from gpucts.record import CLASS_SEPARATOR, CaseResult, Outcome
from gpucts.reports.causes import by_cause
from gpucts.reports.coverage import RUN
from gpucts.util.grouping import group, largest_first
from gpucts.util.text import counted

BACKENDS = {"cuda": "CUDA", "rocm": "ROCm", "cpu": "CPU"}
OTHER = "other"
_PLACES_IN_THE_VERDICT = 3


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
    def is_red(self) -> bool:
        return any(case.outcome.red for case in self.report.record.cases)

    @property
    def card(self) -> str:
        return self.report.record.environment.get("card", "")


@dataclass(frozen=True, slots=True)
class Result:
    device: Device
    case: CaseResult

    @property
    def replay(self) -> str | None:
        return self.device.report.replay(self.case)

    @property
    def anchor(self) -> str:
        return f"failure-{zlib.crc32(ascii((self.device.name, self.case.id)).encode()):08x}"


@dataclass(frozen=True)
class Verdict:
    colour: str
    """A class of the style sheet."""
    opening: str
    places: dict[str, Result]
    """The first few devices and subsystems that fail, each with its first failure."""
    rest: str

    def __str__(self) -> str:
        places = f": {', '.join(self.places)}" if self.places else ""
        return self.opening + places + self.rest


@dataclass(frozen=True)
class Cell:
    states: Counter[str]
    judged: Counter[str]
    notes: list[str]
    stand_ins: list[str]

    @classmethod
    def of(cls, cases: Sequence[CaseResult]) -> "Cell":
        judged = sum((Counter(case.judged) for case in cases), Counter[str]())
        notes = dict.fromkeys(case.message for case in cases if case.outcome is Outcome.SKIPPED)
        stand_ins = {case.stand_in for case in cases if case.stand_in and case.outcome is not Outcome.SKIPPED}
        return cls(states(cases), judged, list(notes), sorted(stand_ins))


@dataclass(frozen=True)
class Skips:
    """Cases of one column that the same devices skipped."""

    column: str
    devices: tuple[str, ...]
    cases: list[str]

    @classmethod
    def of(cls, results: Iterable[Result]) -> list["Skips"]:
        devices = group(((column(r.case), r.case.id), r.device.name) for r in results)
        alike = group(((name, tuple(devices[name, case])), case) for name, case in devices)
        return [cls(*key, cases) for key, cases in alike.items()]

    @property
    def count(self) -> int:
        return len(self.devices) * len(self.cases)

    @property
    def places(self) -> str:
        return " ".join(f"{device}/{self.column}" for device in self.devices)


@dataclass(frozen=True)
class State:
    """One device's verdict."""

    colour: str
    words: str
    target: str
    """The id of the part of the page that says more."""


class Overview:
    def __init__(self, nights: Sequence[Night], words: Sequence[str] = ()) -> None:
        """`words` is the `History.words` with which the nights were packed."""
        self.nights, self._words = nights, words
        self.painter = Painter()
        self._scope, self._upgrade = Scope(), Upgrade()
        self.changes: list[changes.Change] = []
        self.devices = list(map(self._load, sorted({name for night in nights for name in night.runs})))
        self.changes += self._scope.leftovers()
        self._changes_by_device = group((change.device, change) for change in self.changes)
        order = [*BACKENDS.values(), OTHER]
        self.devices.sort(
            key=lambda device: (not device.is_red, order.index(device.backend), _natural(device.name))
        )
        fresh = (changes.Kind.NEWLY_FAILING, changes.Kind.CAME_BACK)
        self._new = {(change.device, change.item) for change in self.changes if change.kind in fresh}
        returned = (changes.Kind.ARRIVED, changes.Kind.CAME_BACK)
        self.new_defects = {change.item for change in self.changes if change.kind in returned}
        self.results = [Result(device, c) for device in self.devices for c in device.report.record.cases]
        columns = {column(result.case) for result in self.results}
        self.columns = sorted(columns, key=lambda name: (name in (RUN, OTHER), name))

    def _load(self, name: str) -> Device:
        *earlier, night = (night for night in self.nights if name in night.runs)
        report = combine.load(night.runs[name].sources)
        current = night is self.nights[-1]
        if current:
            before = combine.load(earlier[-1].runs[name].sources) if earlier else None
            self.changes += changes.between(name, before, report) if len(self.nights) > 1 else ()
            self._scope.add(report.record, before.record if before else None)
            if before and are_two_builds(before.record, report.record):
                self._upgrade.add(name, before.record, report.record)
        else:
            self.changes += changes.between(name, report, None)
        pictures = {title: self.painter.paint(found) for title, found in sorted(report.record.maps.items())}
        report.record.maps.clear()  # the bulk of a record
        return Device(name, report, pictures, None if current else night)

    def verdict(self) -> Verdict:
        lost, caveats = summary.verdict(self.changes), self._scope.caveats()
        remarks = [*filter(None, [lost]), *caveats]
        if all(r.case.outcome is Outcome.SKIPPED or r.case.id == f"{RUN}.judged" for r in self.results):
            return Verdict("failed", "Nothing ran", {}, "".join(f"; {remark}" for remark in remarks))
        if not (causes := self.failures()):
            words = "; ".join(remarks if lost else ["No failures", *caveats])
            return Verdict("failed" if lost else "partial" if caveats else "passed", words, {}, "")
        failures = sorted((r for alike in causes.values() for r in alike), key=self.is_new, reverse=True)
        places = group((f"{column(result.case)} on {result.device.name}", result) for result in failures)
        first = {place: alike[0] for place, alike in islice(places.items(), _PLACES_IN_THE_VERDICT)}
        opening, rest = f"{counted(len(failures), 'failure')} from {counted(len(causes), 'cause')}", ""
        if unnamed := len(places) - len(first):
            opening += f" on {counted(len({result.device.name for result in failures}), 'device')}"
            rest = f" and {unnamed:,} more"
        return Verdict("failed", opening, first, "; ".join([rest, *remarks]))

    def device_states(self) -> list[list[tuple[Device, State]]]:
        """Returns each device with its verdict, in groups of the same verdict, the red ones first."""
        found = ((device, self._state(device)) for device in self.devices)
        alike = group((state.words, (device, state)) for device, state in found)
        return sorted(alike.values(), key=lambda pairs: pairs[0][1].colour != "failed")

    def change_sections(self) -> list[summary.Section]:
        """Returns what `compare --all` prints for the last two nights."""
        opening = self._upgrade.opening(self.changes, self._scope.caveats(), complete=True)
        return opening + summary.sections(self._upgrade.details(self.changes), complete=True)

    def _state(self, device: Device) -> State:
        record, row = device.report.record, f"device-{device.name}"
        if device.last_seen:
            return State("failed", "no report", row)
        if device.is_red:
            found = states(record.cases)
            counts = (f"{found[state]:,} {state}" for state in ("failed", "not run") if found[state])
            return State("failed", ", ".join(counts), "failures")
        if lost := summary.verdict(self._changes_by_device.get(device.name, [])):
            return State("failed", lost, "changes")
        caveats = self._scope.caveats_of(device.name)
        return State("partial" if caveats else "passed", "; ".join(["passed", *caveats]), row)

    def row(self, device: Device) -> dict[str, Cell]:
        found = group((column(case), case) for case in device.report.record.cases)
        return {name: Cell.of(cases) for name, cases in found.items()}

    def failures(self) -> dict[str, list[Result]]:
        """Returns the failures by cause, with the new ones first."""
        groups = by_cause((result, result.case) for result in self.results)
        groups = {cause: sorted(alike, key=self.is_new, reverse=True) for cause, alike in groups.items()}
        return dict(sorted(groups.items(), key=lambda pair: not self.is_new(pair[1][0])))

    def is_new(self, result: Result) -> bool:
        return (result.device.name, result.case.id) in self._new

    def count_new(self, results: Iterable[Result]) -> int:
        return sum(map(self.is_new, results))

    def skips(self) -> dict[str, list[Skips]]:
        """Returns the skips by reason."""
        skipped = (result for result in self.results if result.case.outcome is Outcome.SKIPPED)
        reasons = largest_first(group((r.case.message or "no reason given", r) for r in skipped))
        return {reason: Skips.of(alike) for reason, alike in reasons.items()}

    def history(self) -> dict[str, object]:
        runs = {
            d.name: [n.runs[d.name].packed if d.name in n.runs else [] for n in self.nights]
            for d in self.devices
        }
        return {
            "words": self._words,
            "nights": [night.title for night in self.nights],
            "runs": [*runs.items()],
        }

    def excused(self) -> dict[str, list[Result]]:
        """Returns, by id, the cases that had only expected failures and are not a known defect's own."""
        known = (result for result in self.results if result.case.outcome is Outcome.KNOWN)
        return dict(sorted(group((r.case.id, r) for r in known if not recorded.advice_of(r.case)).items()))

    def maps(self) -> dict[str, dict[str, str]]:
        """Arranges the error maps in tables. A map called "A, B" goes in table A and column B."""
        tables: dict[str, dict[str, str]] = {}
        for name in sorted({name for device in self.devices for name in device.pictures}):
            table, _, heading = name.rpartition(", ")
            tables.setdefault(table, {})[heading] = name
        return tables

    def mapped_devices(self, names: Iterable[str]) -> tuple[list[Device], list[Device]]:
        """Returns the devices to show at once (one of each model, and all with a failure), and the rest."""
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
        drawn = (device.pictures.get(name) for device in self.devices for name in names)
        return sorted({defect for picture in drawn if picture for defect in picture.defects})
