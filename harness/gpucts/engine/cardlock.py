"""Keeps calls that need a whole card apart from all other calls of this user's runs on it."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpucts.reports.files import locked

_POLL_SECONDS = 0.01


@contextmanager
def using_card(
    uuid: str, exclusive: bool, make_room: Callable[[], object] = lambda: None, crowded: bool = False
) -> Iterator[None]:
    """While the card's holder says that it is `crowded`, those who wait call their `make_room`."""
    if not uuid:
        yield
        return
    card = Path(tempfile.gettempdir(), f"gpucts-{os.getuid()}-{uuid}.lock")
    gate = card.with_suffix(".gate")
    # Everyone passes the gate, and an exclusive user keeps it shut, so that sharers cannot starve it.
    with ExitStack() as shut:
        while True:
            try:
                fd = shut.enter_context(locked(gate, shared=not exclusive, wait=False))
                break
            except BlockingIOError:
                if gate.stat().st_size:
                    make_room()
                time.sleep(_POLL_SECONDS)
        if exclusive:
            os.ftruncate(fd, crowded)
        else:
            shut.close()
        with locked(card, shared=not exclusive):
            yield
