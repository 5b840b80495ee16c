"""Keeps Python's garbage collector, which may run at any moment, from changing what a check reads."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def drop_traceback(error: BaseException) -> None:
    """From Python 3.12, an error that a contextmanager swallows keeps its frames' objects in a cycle."""
    error.__traceback__ = None


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For readings that must agree. A collection between them could free a tensor or a graph."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
