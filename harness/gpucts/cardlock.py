"""Keeps calls that need a whole card apart from all other calls of this user's runs on it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpucts.files import locked


@contextmanager
def using_card(uuid: str, exclusive: bool) -> Iterator[None]:
    card = Path(tempfile.gettempdir(), f"gpucts-{os.getuid()}-{uuid}.lock")
    gate = card.with_suffix(".gate")
    # Everyone passes the gate, and an exclusive user keeps it shut, so that sharers cannot starve it.
    if exclusive:
        with locked(gate), locked(card):
            yield
    else:
        with locked(gate):
            pass
        with locked(card, shared=True):
            yield
