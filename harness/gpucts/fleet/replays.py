"""The `gpucts replay` command that tests what a run tested."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpucts.record import RunRecord

LINE = re.compile(r"\n  replay: gpucts replay .*")
"""In a failure's message. Its path was true where the run took place."""


def command(path: Path, options: Sequence[str] = ()) -> str:
    return shlex.join(["gpucts", "replay", "./" * str(path).startswith("-") + str(path), *options])


def options_in(message: str) -> list[str]:
    with suppress(IndexError, ValueError):
        return [word for word in shlex.split(LINE.findall(message)[-1])[4:] if word.startswith("--")]
    return []


def options_of(record: RunRecord) -> list[str]:
    """Those that the run gave with its failures, and what its environment says was under test."""
    given = next(filter(None, (options_in(case.message) for case in record.cases)), [])
    # Joined parts keep each one's value.
    environment = {key: value.partition(" | ")[0] for key, value in record.environment.items()}
    tested = {
        "--python": environment.get("interpreter"),
        "--driver-library": None if "torch" in environment else environment.get("library"),
    }
    named = {option.partition("=")[0] for option in given}
    return [f"{flag}={value}" for flag, value in tested.items() if value and flag not in named] + given
