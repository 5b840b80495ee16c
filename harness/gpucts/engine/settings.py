"""The settings of a run. The controller works them out once, and sends them to xdist's processes."""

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
    """Used to see whether a GPU's failure also happens on the CPU, even if the CPU is not selected."""
    defects: list[KnownDefect]
    grant_known: bool
    """False under --no-known."""
    profile: str
    seed: int
    scale: float
    shard: tuple[int, int] | None
    label: str | None
    required: list[str]
    filtered: bool
    """Whether paths, or pytest's selection options other than -m, leave out cases."""
    report_dir: Path
    call_timeout: float
    shrink_seconds: float
    python: str | None = None
    cases: Sequence[Path] = ()
    subsystems: Sequence[str] = ()
    all_paths: bool = True
    config_file: Path | None = None
    """The gpucts.toml that gave some of the options."""
    marks: str = ""
    """The expression given with -m."""
    replay_options: Sequence[str] = ()
    """The options that make `gpucts replay` test the same software as this run."""
    problems: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each device's slug, the errors of the run that were known before any case."""
    idle_workers: int = IDLE_WORKERS
    most_processes: int = 1
    """How many processes the run may start by itself, since -n was not given."""
    duration: float | None = None
    notes: Sequence[str] = ()
    allow_gpu_faults: bool = False
    traces: dict[str, object] = field(default_factory=dict)
    """What `Subsystem.read_trace` made of the files of --trace, by the id of the case's parameter."""
