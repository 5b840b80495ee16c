"""Ends a run on time, whatever it is stuck in."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import pytest

_LONGEST_GRACE = 5.0
_LAST_MOMENT = 1.0
"""The seconds before the deadline that are reserved for exiting."""
_LONGEST_START = 3.0
"""At most this many seconds of the process's age count as start-up. More was spent on something else."""


def _age() -> float:
    """Returns this process's age in seconds. Start-up and imports count towards the deadline."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


class Deadline:
    """Interrupts the run shortly before the time is up. If that fails, writes the reports and exits."""

    def __init__(self, seconds: float, is_duration: bool = False) -> None:
        """With `is_duration` the safety margins are smaller, since --duration is meant to be used up."""
        self.seconds, self.is_duration, self.reached = seconds, is_duration, False
        self.finish_reports: Callable[[], int] = lambda: pytest.ExitCode.TESTS_FAILED
        self.verdict: Callable[[int], str] = lambda status: "RED: no case ran"
        self.interruptible = True
        self.cut_short = False
        """Whether the time ran out before every case had finished its first pass."""
        self.due = time.monotonic() - min(max(_age(), 0), _LONGEST_START, seconds / 2) + seconds
        self._end = self.due - min(_LAST_MOMENT, seconds / (60 if is_duration else 10))
        grace = max(seconds / 30, min(seconds / 13, 1)) if is_duration else seconds / 10
        self._interrupt_at = self._end - min(_LONGEST_GRACE, grace)
        self._cancelled = threading.Event()
        self._terminal = os.dup(sys.__stdout__.fileno() if sys.__stdout__ else 1)  # pytest will capture it
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def message(self) -> str:
        if self.is_duration:
            return f"the duration of {self.seconds:g} s is too short to run every case once"
        return f"the deadline of {self.seconds:g} s came before the run had finished"

    def close(self) -> None:
        self._cancelled.set()
        os.close(self._terminal)

    def _watch(self) -> None:
        if self._cancelled.wait(self._interrupt_at - time.monotonic()):
            return
        if self.interruptible:
            self.reached = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        if self._cancelled.wait(self._end - time.monotonic()):
            return
        status: int = pytest.ExitCode.TESTS_FAILED
        try:
            status = self.finish_reports()
            limit = "end of the duration" if self.is_duration else "deadline"
            words = f"stopped at the {limit} of {self.seconds:g} s"
            if self.cut_short:
                words += f": {self.message}"
            os.write(self._terminal, f"\ngpucts: {words}\n{self.verdict(status)}\n".encode())
        finally:
            os._exit(status)
