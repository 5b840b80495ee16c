"""Each cost figure by night and by build, for the HTML page's plots."""

import math
import statistics
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gpucts.figures import amount
from gpucts.fleet.costs import hardware_of
from gpucts.record import RunRecord
from gpucts.util.grouping import group

_NOTABLE_MOVEMENT = 0.2


class Measure(NamedTuple):
    """Figures share a plot if all of this is the same."""

    case: str
    name: str
    hardware: str
    unit: str
    basis: str


@dataclass(frozen=True)
class RunCosts:
    """The figures of one run, packed so that a month of a fleet fits in memory."""

    device: str
    build: str
    measures: tuple[Measure, ...]
    values: Sequence[float]
    """NaN stands for a figure that was too noisy."""

    @classmethod
    def of(cls, device: str, record: RunRecord) -> "RunCosts":
        measures, values = [], array("d")
        for case in record.cases:
            for name, figure in case.costs.items():
                measures.append(Measure(case.id, name, hardware_of(record, case), figure.unit, figure.basis))
                values.append(math.nan if figure.too_noisy else figure.value)
        return cls(device, _build_of(record.environment), _shared(tuple(measures)), values)


@cache
def _shared(measures: tuple[Measure, ...]) -> tuple[Measure, ...]:
    return measures


def _build_of(environment: Mapping[str, str]) -> str:
    parts = [f"{key} {environment[key]}" for key in ("torch", "driver", "runtime") if environment.get(key)]
    if commit := environment.get("torch_commit"):
        parts.insert(1, f"commit {commit[:8]}")
    if (settings := environment.get("allocator_settings", "default")) != "default":
        parts.append(settings)
    return ", ".join(parts) or "an unnamed build"


class Point(NamedTuple):
    """The runs of one night or one build. costs.js reads these fields in order."""

    place: int
    """The number of the night or build."""
    median: float
    least: float
    most: float
    device_with_most: str
    """Empty if there is only one run."""


@dataclass(frozen=True)
class Series:
    measure: Measure
    by_night: list[Point]
    by_build: list[Point]
    noisy_runs: int

    @property
    def latest(self) -> str:
        return amount(self.by_night[-1].median, self.measure.unit) if self.by_night else ""

    @property
    def movement(self) -> float:
        """The range of its last two nights, as a share of their largest value."""
        recent = self.by_night[-2:]
        most = max((point.most for point in recent), default=0)
        return most and 1 - min(point.least for point in recent) / most


class CostHistory:
    def __init__(self, nights: Sequence[Sequence[RunCosts]]) -> None:
        runs = [(night, run) for night, own in enumerate(nights) for run in own if run.measures]
        self.builds = {build: n for n, build in enumerate(dict.fromkeys(run.build for _, run in runs))}
        """The number of each build, in the order in which they first ran."""
        alike = group((run.measures, (night, run)) for night, run in runs)
        columns = group(
            (measure, (column, own))
            for measures, own in alike.items()
            for column, measure in enumerate(measures)
        )
        series = [
            self._series(measure, ((night, run, run.values[at]) for at, own in found for night, run in own))
            for measure, found in columns.items()
        ]
        series.sort(key=lambda each: -each.movement if each.movement > _NOTABLE_MOVEMENT else 0)
        self.cases = group((each.measure.case, each) for each in series)
        """Each case's series. Those that moved most come first."""

    def _series(self, measure: Measure, found: Iterable[tuple[int, RunCosts, float]]) -> Series:
        every = list(found)
        steady = [(night, run, value) for night, run, value in every if not math.isnan(value)]
        return Series(
            measure,
            _points((night, (value, run.device)) for night, run, value in steady),
            _points((self.builds[run.build], (value, run.device)) for _, run, value in steady),
            len(every) - len(steady),
        )


def _points(placed: Iterable[tuple[int, tuple[float, str]]]) -> list[Point]:
    points = []
    for place, found in sorted(group(placed).items()):
        values = [value for value, _ in found]
        numbers = (float(f"{each:.4g}") for each in (statistics.median(values), min(values), max(values)))
        median, least, most = numbers
        points.append(Point(place, median, least, most, max(found)[1] if found[1:] else ""))
    return points
