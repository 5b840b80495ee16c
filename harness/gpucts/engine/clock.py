"""A clock that stops while a scheduler has the job suspended, so that a pause is not taken for a hang."""

import threading
import time
from functools import cache

_BEAT_SECONDS = 0.25
_LEAST_PAUSE = 2.0
"""A gap of this many seconds means that the process was suspended, and not just waiting for a core."""


class _Heartbeat:
    def __init__(self) -> None:
        self._lock, self._last, self._missed = threading.RLock(), time.monotonic(), 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            self.beat()

    def beat(self) -> float:
        with self._lock:
            gap = time.monotonic() - self._last
            self._last += gap
            self._missed += gap if gap > _LEAST_PAUSE else 0
            return self._missed


_heartbeat = cache(_Heartbeat)


def suspended() -> float:
    """Returns the seconds for which this process has been suspended since the first call."""
    return _heartbeat().beat()


def awake() -> float:
    """Returns the monotonic clock minus the time spent suspended."""
    return time.monotonic() - suspended()
