"""All that the controller needs to know of a case, since it may share no disk with the case's process."""

from dataclasses import dataclass, field

from gpucts.reports.record import CaseResult, ErrorMap

PROGRESS = "progress"
"""The phase of a report that carries a delivery and is none of pytest's results."""


@dataclass
class Delivery:
    result: CaseResult
    findings: dict[str, str] = field(default_factory=dict)
    regimes: dict[str, int] = field(default_factory=dict)
    maps: dict[str, ErrorMap] = field(default_factory=dict)
    files: dict[str, str | bytes] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Errors of the run on the case's device, by name."""
    narrowed: bool = False
    selection: str = ""
    interim: bool = False
    """The case goes on, and its result will take the place of this one."""


@dataclass
class Notice:
    """Under --duration: news of a case that leaves its result as it is. Its next word replaces this one."""

    in_flight: bool = False
    """A call is waiting for its answer."""
    hang: Delivery | None = None
    """That call is overdue, and this is the case's result if the run ends now."""
    problems: dict[str, str] = field(default_factory=dict)
