"""The `gpucts replay` command for a failure, with the options that test the same software as the run."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from gpucts.record import CaseResult, RunRecord
from gpucts.util.text import printable


def arguments(path: Path, options: Sequence[str]) -> list[str]:
    """Returns the value for `CaseResult.replay`."""
    return [f"./{path}" if str(path).startswith("-") else str(path), *options]


def command(arguments: Sequence[str]) -> str:
    return shlex.join(["gpucts", "replay", *arguments])


def note(arguments: Sequence[str]) -> str:
    """Returns the line that shows the command in a failure's message."""
    return f"replay: {command(arguments)}"


def with_note_replaced(case: CaseResult, new_note: str | None) -> str:
    """Returns the message without its replay line, whose path was valid only where the run took place."""
    if not case.replay:
        return case.message
    return case.message.replace(printable(f"\n  {note(case.replay)}"), f"\n  {new_note}" if new_note else "")


def options_in(case: CaseResult) -> list[str]:
    """Returns the options of a case's command. A record is not trusted to add any other argument."""
    return [word for word in case.replay[1:] if word.startswith("--")]


def options_of(record: RunRecord) -> list[str]:
    """Returns the options of the run's own replay commands, completed from its environment."""
    given = next(filter(None, map(options_in, record.cases)), [])
    # A merged record joins the values of its parts with " | ".
    environment = {key: value.partition(" | ")[0] for key, value in record.environment.items()}
    tested = {
        "--python": environment.get("interpreter"),
        "--driver-library": None if "torch" in environment else environment.get("library"),
    }
    named = {option.partition("=")[0] for option in given}
    return [f"{flag}={value}" for flag, value in tested.items() if value and flag not in named] + given
