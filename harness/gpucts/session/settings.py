"""All that was decided for a run. The controller hands it to xdist's workers, which decide nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpucts.devices import Device
from gpucts.engine.pool import IDLE_WORKERS
from gpucts.known.entries import KnownDefect


@dataclass(frozen=True)
class Settings:
    devices: list[Device]
    cpu: Device | None
    """For the second opinion on a GPU's failure, whether or not it is selected."""
    defects: list[KnownDefect]
    grant_known: bool
    profile: str
    seed: int
    scale: float
    shard: tuple[int, int] | None
    label: str | None
    required: list[str]
    filtered: bool
    """By paths or by pytest's selectors other than -m."""
    report_dir: Path
    call_timeout: float
    shrink_seconds: float
    python: str | None = None
    cases: Sequence[Path] = ()
    subsystems: Sequence[str] = ()
    all_paths: bool = True
    marks: str = ""
    """The expression given with -m."""
    replay_options: Sequence[str] = ()
    """What `gpucts replay` needs to test the same thing."""
    problems: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each device's slug, the errors of the run that were known before any case."""
    idle_workers: int = IDLE_WORKERS
    duration: float | None = None
    notes: Sequence[str] = ()
    allow_gpu_faults: bool = False
