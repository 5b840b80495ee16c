"""The host's limits on files, processes and memory, and how many cases at a time fit within them."""

import math
import os
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpucts.devices import Device
from gpucts.engine.health import SMALL_CALL
from gpucts.engine.pool import IDLE_WORKERS
from gpucts.errors import BadInput
from gpucts.util.text import sized

GIB = 2**30

# The driver and each expandable segment reserve more address space than the GPU has memory.
_ADDRESS_SPACE_WITH_A_GPU = 2**43
_RLIMITS = (
    (resource.RLIMIT_NOFILE, "open files", "-n", 512),
    (resource.RLIMIT_AS, "address space", "-v", 16 * GIB),
    (resource.RLIMIT_DATA, "data", "-d", 4 * GIB),
    (resource.RLIMIT_FSIZE, "file size", "-f", 8 * GIB),  # it also limits memfd files
)
_TEMPORARY_BYTES = 16 * 2**20


class Fit(NamedTuple):
    cases: int
    """How many can run at a time."""
    reason: str


def require_limits(with_gpu: bool) -> None:
    for limit, name, flag, need in _RLIMITS:
        need = _ADDRESS_SPACE_WITH_A_GPU if with_gpu and limit == resource.RLIMIT_AS else need
        if 0 <= (allowed := resource.getrlimit(limit)[0]) < need:
            show, value = (str, need) if limit == resource.RLIMIT_NOFILE else (sized, "unlimited")
            raise BadInput(
                f"the limit on {name} is {show(allowed)}, and the cases need {show(need)}. "
                f"Raise it with `ulimit {flag} {value}`"
            )
    if shutil.disk_usage(tempfile.gettempdir()).free < _TEMPORARY_BYTES:
        raise BadInput(f"the disk of {tempfile.gettempdir()} is full. Make room, or set TMPDIR")
    if (fit := host_fit(with_gpu)).cases < 1:
        raise BadInput(fit.reason)


def cores(root: Path = Path("/")) -> int:
    """Counts the cores that this process may use. A container's quota can be far below those that it sees."""
    counts = [len(os.sched_getaffinity(0))]
    for group in _control_groups(root, "cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def host_fit(with_gpu: bool, root: Path = Path("/")) -> Fit:
    # A case has its own process and its workers, each with the driver's threads; one runs torch's pool.
    asked = re.match(r"\d+", os.environ.get("OMP_NUM_THREADS", ""))
    threads = int(asked[0]) if asked else len(os.sched_getaffinity(0))
    tasks, memory = threads + (40 if with_gpu else 12), 3 * GIB // 2 if with_gpu else GIB // 2
    fits = []
    for left, name in _tasks_left(root):
        need = f"a run needs {tasks}, plus {tasks} for each parallel case. Raise {name}"
        fits.append(Fit(left // tasks - 1, f"the limit on processes and threads leaves {left}, and {need}"))
    for left, name in _memory_left(root):
        need = f"a run needs 1 GiB, plus {sized(memory)} for each parallel case. Give it more"
        fits.append(Fit((left - GIB) // memory, f"{name} leaves {sized(max(left, 0))} of memory, and {need}"))
    return min(fits)


def gpu_fit(devices: Sequence[Device], idle_workers: int = IDLE_WORKERS) -> Fit:
    """Counts the cases that fit in GPU memory, each with a context for every idle worker and one more."""
    cards = [device for device in devices if device.context_bytes]
    fitting = [max(1, c.room // ((idle_workers + 1) * c.context_bytes + 2 * SMALL_CALL)) for c in cards]
    reason = ", ".join(f"{card.name} has {sized(card.room)} free" for card in cards)
    return Fit(sum(fitting) or 2**31, reason)


def _tasks_left(root: Path) -> Iterator[tuple[int, str]]:
    for group in _control_groups(root, "pids"):
        with suppress(OSError, ValueError):
            left = _number(group / "pids.max") - _number(group / "pids.current")
            yield left, "the control group's pids.max (docker run --pids-limit)"
    if os.getuid() and (allowed := resource.getrlimit(resource.RLIMIT_NPROC)[0]) >= 0:
        for task in root.glob("proc/[0-9]*/task"):
            with suppress(OSError):
                if task.stat().st_uid == os.getuid():
                    allowed -= len(os.listdir(task))
        yield allowed, "it with `ulimit -u`"


def _memory_left(root: Path) -> Iterator[tuple[int, str]]:
    yield 1024 * _field(root / "proc/meminfo", "MemAvailable:"), "the host"
    for group in _control_groups(root, "memory"):
        for limit, used in ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"):
            with suppress(OSError, ValueError):
                left = _number(group / limit) - _field(group / "memory.stat", used)
                yield left, "the control group's limit (docker run --memory)"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's control group and its ancestors, for cgroup v1 and v2."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _number(path: Path) -> int:
    return int(path.read_text())


def _field(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)))
