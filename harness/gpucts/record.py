"""The run record: all that is known of one run on one device. docs/reports.md describes each field."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

FORMAT = "gpucts-run"
VERSION = 1
CLASS_SEPARATOR = "::"
"""Joins class and name in the id of a case that comes from another producer's JUnit file."""


class Outcome(StrEnum):
    PASSED = "passed"
    FIXED = "fixed"
    KNOWN = "known"
    SKIPPED = "skipped"
    FAILED = "failed"
    FLAKY = "flaky"
    CRASHED = "crashed"
    HUNG = "hung"
    ERROR = "error"
    NOT_RUN = "not_run"

    @property
    def red(self) -> bool:
        return self not in (Outcome.PASSED, Outcome.FIXED, Outcome.KNOWN, Outcome.SKIPPED)


@dataclass(frozen=True)
class WorstError:
    """The allowed result that came nearest to the edge of its tolerance."""

    share: float
    where: str


@dataclass(frozen=True)
class Axis:
    label: str
    edges: tuple[float, ...]
    """Rising and finite. Values beyond the ends fall into the outer cells."""


@dataclass
class ErrorMap:
    x: Axis
    y: Axis
    errors: dict[str, float] = field(default_factory=dict)
    """For each cell "column,row" that was reached: the worst error as a share of its tolerance."""
    known: dict[str, str] = field(default_factory=dict)
    """For each cell whose excess errors a known defect explains: its id."""
    failed: list[str] = field(default_factory=list)
    """The cells that hold an error which nothing explains."""


def merge_maps(into: dict[str, ErrorMap], others: Mapping[str, ErrorMap]) -> None:
    for name, other in others.items():
        merged = into.setdefault(name, ErrorMap(other.x, other.y))
        errors = merged.errors
        errors.update({cell: error for cell, error in other.errors.items() if error > errors.get(cell, -1)})
        merged.known.update(other.known)
        merged.failed = sorted({*merged.failed, *other.failed})


@dataclass
class CaseResult:
    id: str
    outcome: Outcome
    message: str = ""
    seconds: float = 0
    examples: int = 0
    judged: dict[str, int] = field(default_factory=dict)
    weak: int = 0
    excused: dict[str, int] = field(default_factory=dict)
    steered: dict[str, int] = field(default_factory=dict)
    worst: WorstError | None = None
    behaviour: dict[str, str] = field(default_factory=dict)
    stand_in: str | None = None
    unavailable: bool = False
    defect: str | None = None
    cause: str | None = None
    input: str | None = None
    reproducer: str | None = None

    @property
    def subsystem(self) -> str:
        return self.id.partition(".")[0]


@dataclass
class RunRecord:
    device: str
    label: str | None = None
    started: str = ""
    seconds: float = 0
    profile: str = ""
    seed: int = 0
    scale: float = 1
    shard: tuple[int, int] | None = None
    filtered: bool = False
    required: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    cases: list[CaseResult] = field(default_factory=list)
    regimes: dict[str, dict[str, int]] = field(default_factory=dict)
    maps: dict[str, ErrorMap] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return report_name(self.label, self.device)

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        return (
            json.dumps(document, default=vars, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
            + "\n"
        )


def report_name(label: str | None, device_slug: str) -> str:
    """Tells one machine's device from all others, in file names and report ids."""
    return f"{label}-{device_slug}" if label else device_slug
