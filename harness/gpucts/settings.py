"""All that was decided for a run. The controller hands it to xdist's workers, which decide nothing."""

from dataclasses import dataclass
from pathlib import Path

from gpucts.devices import Device
from gpucts.known import KnownDefect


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
    report_dir: Path
    call_timeout: float
    shrink_seconds: float
