"""Keeps calls that need a whole card apart from all other calls of this user's runs on it."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpucts.reports.files import locked

_POLL_SECONDS = 0.005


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

    def wait_for(path: Path, shared: bool, held: ExitStack) -> int:
        while True:
            try:
                return held.enter_context(locked(path, shared, wait=False))
            except BlockingIOError:
                if gate.stat().st_size:
                    make_room()
                time.sleep(_POLL_SECONDS)

    # Exclusive users stand in the gate together until they are done, and a sharer needs it to itself for a
    # moment. So sharers cannot starve them, nor slip in between two and make the second wait.
    with ExitStack() as in_gate, ExitStack() as on_card:
        fd = wait_for(gate, exclusive, in_gate)
        wait_for(card, not exclusive, on_card)
        os.ftruncate(fd, crowded)
        if not exclusive:
            in_gate.close()
        yield
