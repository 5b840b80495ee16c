"""The run record: everything about one run on one device. docs/failures.md describes each field."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

import msgspec

from gpucts.figures import Figure

FORMAT = "gpucts-run"
VERSION = 1
REVISION = 2
"""Rises when fields are added that an older reader can ignore. A file without this key is revision 1."""
TOO_LITTLE_CHECKED = "too little could be checked"
"""The `cause` of a case that found nothing wrong, but did not check enough to pass."""
REPRODUCER_FOLDERS = ("failures", "known")
SCRIPT_SUFFIXES = (".py", ".bin")
"""The files beside a reproducer: its script, and that script's large inputs."""
_OPTIONAL = {"features", "unrun", "lacked_room", "whole_subsystems", "selection", "worst_at"}
_OPTIONAL |= {"error", "replay", "summary", "worst_at_zero", "worst_cell", "shrunk_in", "costs"}
_OPTIONAL |= {"advice", "workaround_passed"}
_OPTIONAL |= {"implementations", "severity"}
"""Fields that are left out when they are empty."""
CLASS_SEPARATOR = "::"
"""Joins class and name in the id of a case that comes from another test runner's JUnit file."""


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
    worst_cell: str = ""
    """The cell of that point. Recorded errors are capped, so `errors` alone may not tell."""


def merge_maps(into: dict[str, ErrorMap], others: Mapping[str, ErrorMap]) -> None:
    for name, other in others.items():
        merged = into.setdefault(name, ErrorMap(other.x, other.y))
        errors = merged.errors
        if max(other.errors.values(), default=-1) > max(errors.values(), default=-1):
            merged.worst_at, merged.worst_cell = other.worst_at, other.worst_cell
        errors.update({cell: error for cell, error in other.errors.items() if error > errors.get(cell, -1)})
        merged.known.update(other.known)
        merged.failed = sorted({*merged.failed, *other.failed})


@dataclass(frozen=True)
class Advice:
    """What a known defect's entry tells a user. known/advice.py ranks and filters these."""

    subsystem: str
    id: str
    summary: str
    impact: str = ""
    uses: tuple[str, ...] = ()
    example: str = ""
    workaround: str = ""
    has_workaround_call: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    """The affected ranges of "torch" and "runtime". A missing key means all releases."""
    backends: tuple[str, ...] = ()
    unobserved: tuple[str, ...] = ()
    """Those of `backends` where the defect is only suspected."""
    link: str = ""

    @property
    def case_id(self) -> str:
        return f"{self.subsystem}.known.{self.id}"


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
    error: str = ""
    """For an exception, crash or hang: its first line, by which failures are grouped across subsystems."""
    replay: list[str] = field(default_factory=list)
    """The arguments of the `gpucts replay` command in the message: the reproducer's path, then options."""
    shrunk_in: str = ""
    """For a failure that was left as found: the case and device that shrink the same cause."""
    summary: str = ""
    """For the case of a known defect: what the defect is."""
    implementations: dict[str, int] = field(default_factory=dict)
    """For each function of torch's that the user replaced: the number of inputs that the user's ran."""
    severity: float = 0
    """For a wrong number: its relative error, at most 2, or 100 for a false infinity or NaN."""
    worst_at_zero: bool = False
    """Whether `worst` is at a result of zero, where any error fills the tolerance. Only in revision 1."""
    advice: Advice | None = None
    """For the case of a known defect, whatever its outcome. Older records lack it: see known/recorded.py."""
    workaround_passed: bool = False
    """Whether the defect reproduced, and its workaround's call then ran and passed."""
    costs: dict[str, Figure] = field(default_factory=dict)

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
    """For a shard: a hash of the ids of the cases of all shards together."""

    @property
    def name(self) -> str:
        return report_name(self.label, self.device)

    def to_json(self) -> str:
        cases = [_stored(case) for case in self.cases]
        document = {"format": FORMAT, "version": VERSION, **_stored(self), "revision": REVISION}
        document["cases"] = cases
        document["maps"] = {name: _stored(error_map) for name, error_map in self.maps.items()}
        try:
            return msgspec.json.encode(document, enc_hook=float).decode() + "\n"
        except UnicodeEncodeError:  # a path is not UTF-8; json handles that, but is several times slower
            return json.dumps(document, default=vars, ensure_ascii=False) + "\n"


def _stored(part: object) -> dict[str, object]:
    return {key: value for key, value in vars(part).items() if value or key not in _OPTIONAL}


def report_name(label: str | None, device_slug: str) -> str:
    """Returns the name of one machine's device in file names and report ids."""
    return f"{label}-{device_slug}" if label else device_slug
