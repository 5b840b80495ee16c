"""The messages that a case sends to the controller, which may be on another machine."""

from dataclasses import dataclass, field

from gpucts.record import CaseResult, ErrorMap

PROGRESS = "progress"
"""The `when` of a pytest report that only carries one of these messages, and is not a test result."""


@dataclass
class Delivery:
    """A case's result, with the files and totals that belong to it."""

    result: CaseResult
    findings: dict[str, str] = field(default_factory=dict)
    regimes: dict[str, int] = field(default_factory=dict)
    maps: dict[str, ErrorMap] = field(default_factory=dict)
    files: dict[str, str | bytes] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Errors of the run on the case's device, by name."""
    narrowed: bool = False
    """Whether the selection leaves out part of a subsystem."""
    selection: str = ""
    """The value for `RunRecord.selection`."""
    interim: bool = False
    """Whether the case is still running, so that a later result will replace this one."""


@dataclass
class Notice:
    """A status update under --duration. It changes no result, and the case's next message replaces it."""

    in_flight: bool = False
    """Whether a call is still running."""
    hang: Delivery | None = None
    """If that call is overdue: the result to record should the run end now."""
    problems: dict[str, str] = field(default_factory=dict)
