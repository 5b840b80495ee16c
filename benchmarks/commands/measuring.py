"""Runs a command on a terminal, and measures its time and the memory of its largest process."""

import os
import pty
import select
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mib: float
    status: int
    output: list[tuple[float, str]]
    """Each piece of output, with its seconds since the start."""

    @property
    def text(self):
        return "".join(piece for _, piece in self.output)


def measure(command, folder, environment):
    mark = uuid.uuid4().hex
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "GPUCTS_BENCHMARK": mark} | environment
    ours, theirs = pty.openpty()
    began, output, peak, next_look = time.monotonic(), [], 0, _SECONDS_BETWEEN_LOOKS
    words = [*map(str, command)]
    with subprocess.Popen(words, cwd=folder, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        # The peak that wait4 gives leaves out the workers, which are not the command's own children.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if piece := _read(ours):
                output.append((time.monotonic() - began, piece))
            if time.monotonic() - began > next_look:
                peak, next_look = max([peak, *_peaks_kib(mark)]), next_look + _SECONDS_BETWEEN_LOOKS
        seconds, process.returncode = time.monotonic() - began, os.waitstatus_to_exitcode(ended[1])
    output += [(seconds, piece) for piece in iter(lambda: _read(ours), "")]
    os.close(ours)
    return Measurement(seconds, max(peak, ended[2].ru_maxrss) / 1024, process.returncode, output)


def _read(terminal):
    try:
        is_ready = select.select([terminal], [], [], 0.01)[0]
        return os.read(terminal, 2**16).decode(errors="replace") if is_ready else ""
    except OSError:  # every process has closed it
        time.sleep(0.01)
        return ""


def _peaks_kib(mark):
    """Yields the resident memory of each process that has `mark` in its environment."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                lines = (process / "status").read_text().splitlines()
                yield from (int(line.split()[1]) for line in lines if line.startswith(("VmHWM", "VmRSS")))
