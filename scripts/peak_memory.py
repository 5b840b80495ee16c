"""Runs a command, and prints the peak resident memory of the largest processes below it."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

TARGET_MIB = 2048
SAMPLE_SECONDS = 0.2


def peaks_below(pid: int) -> Iterator[tuple[int, int]]:
    """Each process with its high-water mark in MiB. `wait` would not report the workers that were killed."""
    with suppress(OSError):  # it has just exited
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            yield pid, int(peak[1]) // 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from peaks_below(int(child))


def main(command: list[str]) -> int:
    peaks: dict[int, int] = {}
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            for pid, mib in peaks_below(process.pid):
                peaks[pid] = max(mib, peaks.get(pid, 0))  # exec resets the mark
            time.sleep(SAMPLE_SECONDS)
    if not peaks:
        sys.exit("the command ended before its memory was sampled")
    largest = sorted(peaks.values(), reverse=True)[:5]
    print(f"peak MiB, of {len(peaks)} processes: {', '.join(map(str, largest))} (target {TARGET_MIB})")
    return process.returncode or int(largest[0] > TARGET_MIB)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else "usage: peak_memory.py COMMAND [ARGUMENT...]")
