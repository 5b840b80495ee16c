"""Threads that call the driver at the same time as the program's steps."""

import atexit
import threading
from collections.abc import Callable


class ConcurrentThreads:
    """Each calls `work` again and again, until `stop` or the end of the process."""

    def __init__(self, count: int, work: Callable[[], None]) -> None:
        self._over = threading.Event()
        self._errors: list[Exception] = []
        self._threads = [
            threading.Thread(target=self._repeat, args=(work,), daemon=True) for _ in range(count)
        ]
        atexit.register(self.stop)
        for thread in self._threads:
            thread.start()

    def _repeat(self, work: Callable[[], None]) -> None:
        try:
            while not self._over.is_set():
                work()
        except Exception as error:
            self._errors.append(error)

    def stop(self) -> None:
        """Waits for the threads, and raises the first error that one of them had."""
        atexit.unregister(self.stop)
        self._over.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
