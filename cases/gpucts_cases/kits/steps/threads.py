"""Threads that take turns, one step at a time, so that an interleaving is part of the program."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

NEW_THREAD = 3
"""The number of a thread that starts for one step and has ended by the next. 0 is the main thread."""


class Threads:
    def __init__(self, initializer: Any = None, *arguments: object) -> None:
        """Each thread first calls `initializer(*arguments)`."""
        self._initializer, self._arguments = initializer, arguments
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def run(self, number: int) -> Callable[[Callable[[], object]], None]:
        """A decorator that calls its function at once on that thread, and waits for it."""

        def call(function: Callable[[], object]) -> None:
            if number not in self._threads:
                self._threads[number] = ThreadPoolExecutor(1, "", self._initializer, self._arguments)
            try:
                self._threads[number].submit(function).result()
            finally:
                if number == NEW_THREAD:
                    self._end(number)

        return call

    def close(self) -> None:
        for number in [*self._threads]:
            self._end(number)

    def _end(self, number: int) -> None:
        with self._threads.pop(number) as thread:
            task = thread.submit(threading.get_native_id).result()
        # A join returns early. The next thread would then take a new stack and heap, which looks like a leak.
        while os.path.exists(f"/proc/self/task/{task}"):
            os.sched_yield()
