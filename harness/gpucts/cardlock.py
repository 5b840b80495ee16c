"""Keeps calls that need a whole card apart from all other calls of this user's runs on it."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"gpucts-{os.getuid()}-{name}.lock")
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, mode)
        yield
    finally:
        os.close(fd)


@contextmanager
def using_card(uuid: str, exclusive: bool) -> Iterator[None]:
    # Everyone passes the gate, and an exclusive user keeps it shut, so that sharers cannot starve it.
    if exclusive:
        with _locked(f"{uuid}-gate", fcntl.LOCK_EX), _locked(uuid, fcntl.LOCK_EX):
            yield
    else:
        with _locked(f"{uuid}-gate", fcntl.LOCK_EX):
            pass
        with _locked(uuid, fcntl.LOCK_SH):
            yield
