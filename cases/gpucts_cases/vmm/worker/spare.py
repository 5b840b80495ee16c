"""Keeps the second process of one program for the next, since a new one costs a GPU context."""

from contextlib import suppress

from gpucts_cases.kits.worker.remote import Died, Remote

_spares: list[tuple[Remote, bool]] = []
"""At most one, and whether it has taken an invalid step."""


def has_room_for_spare() -> bool:
    return not _spares


def keep_spare(process: Remote, took_invalid_steps: bool) -> None:
    _spares.append((process, took_invalid_steps))


def take_spare(for_invalid_steps: bool) -> Remote | None:
    """What an invalid step has left behind must not be blamed on a valid program."""
    if not _spares:
        return None
    process, took_invalid_steps = _spares.pop()
    if for_invalid_steps or not took_invalid_steps:
        with suppress(Died):
            process.run("pass")
            return process
    process.kill()
    return None
