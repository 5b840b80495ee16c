"""The host's limits on files, processes and memory, and how many cases at a time fit within them."""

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
from gpucts.reports.plaintext import sized

GIB = 2**30

# A card's driver and each expandable segment reserve address space for more than the card's whole memory.
_ADDRESS_SPACE_WITH_A_CARD = 2**43
_RLIMITS = (
    (resource.RLIMIT_NOFILE, "open files", "-n", 512),
    (resource.RLIMIT_AS, "address space", "-v", 16 * GIB),
    (resource.RLIMIT_DATA, "data", "-d", 4 * GIB),
    (resource.RLIMIT_FSIZE, "file size", "-f", 8 * GIB),  # it holds for files in memory too
)
_TEMPORARY_BYTES = 16 * 2**20


class Fit(NamedTuple):
    cases: int
    """How many can run at a time."""
    reason: str


def require_limits(with_card: bool) -> None:
    for limit, name, flag, need in _RLIMITS:
        need = _ADDRESS_SPACE_WITH_A_CARD if with_card and limit == resource.RLIMIT_AS else need
        if 0 <= (allowed := resource.getrlimit(limit)[0]) < need:
            show, value = (str, need) if limit == resource.RLIMIT_NOFILE else (sized, "unlimited")
            raise BadInput(
                f"the limit on {name} is {show(allowed)}, and the cases need {show(need)}. "
                f"Raise it with `ulimit {flag} {value}`"
            )
    if shutil.disk_usage(tempfile.gettempdir()).free < _TEMPORARY_BYTES:
        raise BadInput(f"the disk of {tempfile.gettempdir()} is full. Make room, or set TMPDIR")
    if (fit := host_fit(with_card)).cases < 1:
        raise BadInput(fit.reason)


def host_fit(with_card: bool, root: Path = Path("/")) -> Fit:
    # A case has its own process and its workers, each with the driver's threads; one runs torch's pool.
    asked = re.match(r"\d+", os.environ.get("OMP_NUM_THREADS", ""))
    threads = int(asked[0]) if asked else len(os.sched_getaffinity(0))
    tasks, memory = threads + (40 if with_card else 12), 3 * GIB // 2 if with_card else GIB // 2
    fits = []
    for left, name in _tasks_left(root):
        need = f"a run needs {tasks} and as many again for each case at a time. Raise {name}"
        fits.append(Fit(left // tasks - 1, f"the limit on processes and threads leaves {left}, and {need}"))
    for left, name in _memory_left(root):
        need = f"a run needs 1 GiB and {sized(memory)} for each case at a time. Give it more"
        fits.append(Fit((left - GIB) // memory, f"{name} leaves {sized(max(left, 0))} of memory, and {need}"))
    return min(fits)


def card_fit(devices: Sequence[Device], idle_workers: int = IDLE_WORKERS) -> Fit:
    """A case keeps its idle workers' contexts, and needs one more for a fresh worker or a second process."""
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
                allowed -= len(os.listdir(task)) * (task.stat().st_uid == os.getuid())
        yield allowed, "it with `ulimit -u`"


def _memory_left(root: Path) -> Iterator[tuple[int, str]]:
    yield 1024 * _field(root / "proc/meminfo", "MemAvailable:"), "the host"
    for group in _control_groups(root, "memory"):
        for limit, used in ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"):
            with suppress(OSError, ValueError):
                left = _number(group / limit) - _field(group / "memory.stat", used)
                yield left, "the control group's limit (docker run --memory)"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Ours and those above it, in either version's layout."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", controller):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _number(path: Path) -> int:
    return int(path.read_text())


def _field(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)))
