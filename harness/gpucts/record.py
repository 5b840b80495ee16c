"""The run record: all that is known of one run on one device. docs/reports.md describes each field."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

import msgspec

FORMAT = "gpucts-run"
VERSION = 1
REPRODUCER_FOLDERS = ("failures", "known")
SCRIPT_SUFFIXES = (".py", ".bin")
"""Beside a reproducer: its script, and that script's large inputs."""
_OPTIONAL = ("features", "unrun", "lacked_room", "whole_subsystems", "selection", "worst_at")
"""Fields that are left out when they are empty."""
CLASS_SEPARATOR = "::"
"""Joins class and name in the id of a case that comes from another producer's JUnit file."""


class Outcome(str, Enum):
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

    def __str__(self) -> str:
        return self.value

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
    """One axis of an error map."""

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
    worst_at: str = ""
    """The point with the largest error."""


def merge_maps(into: dict[str, ErrorMap], others: Mapping[str, ErrorMap]) -> None:
    for name, other in others.items():
        merged = into.setdefault(name, ErrorMap(other.x, other.y))
        errors = merged.errors
        if max(other.errors.values(), default=-1) > max(errors.values(), default=-1):
            merged.worst_at = other.worst_at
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
    features: list[str] = field(default_factory=list)
    unrun: dict[str, int] = field(default_factory=dict)
    lacked_room: bool = False

    @property
    def subsystem(self) -> str:
        return self.id.partition(".")[0]

    @property
    def state(self) -> str:
        """The outcome as summary tables count it, where every kind of failure is "failed"."""
        if self.outcome is Outcome.NOT_RUN:
            return "not run"
        return "failed" if self.outcome.red else self.outcome.value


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
    whole_subsystems: bool = False
    selection: str = ""
    """For a shard: a digest of the ids of the cases that all the shards together were to run."""

    @property
    def name(self) -> str:
        return report_name(self.label, self.device)

    def to_json(self) -> str:
        cases = [_stored(case) for case in self.cases]
        document = {"format": FORMAT, "version": VERSION, **_stored(self), "cases": cases}
        document["maps"] = {name: _stored(error_map) for name, error_map in self.maps.items()}
        try:
            return msgspec.json.encode(document, enc_hook=float).decode() + "\n"
        except UnicodeEncodeError:  # a path that is no UTF-8; this is several times as slow
            return json.dumps(document, default=vars, ensure_ascii=False) + "\n"


def _stored(part: object) -> dict[str, object]:
    return {key: value for key, value in vars(part).items() if value or key not in _OPTIONAL}


def report_name(label: str | None, device_slug: str) -> str:
    """Tells one machine's device from all others, in file names and report ids."""
    return f"{label}-{device_slug}" if label else device_slug
