"""A file of the lines that a worker has run. It is written ahead of them, so it survives a crash."""

import enum
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path


class Part(str, enum.Enum):
    """Where in a program lines belong."""

    SETUP = "setup"
    """Run once, for all rounds."""
    STEPS = "steps"
    """The pass in which everything is observed."""
    ROUND = "round"
    DOUBLED_ROUND = "doubled round"
    COUNTERS = "counters"
    """The expression that reads what a leak would raise."""


@dataclass
class Entry:
    part: Part
    number: int
    """Of the step. A program's start is 0, and its cleanup comes after the last step."""
    rounds: int
    """How many have begun."""
    code: str
    guards: Sequence[str] = ()
    """Context managers for the errors that a correct implementation may raise here."""
    only_for: str = ""
    """The lines only set this variable, so a script that does not use it goes without them."""
    raised: bool = False
    """It raised an error that the program had asked for, and the program went on."""


@cache
def begin(path: str) -> None:
    """Empties it once in each worker, since a call that ran out of memory is tried again in a new one."""
    Path(path).write_bytes(b"")


def append(path: str, entry: Entry | int) -> None:
    """A number is the index of an earlier entry, and says that it `raised`."""
    with open(path, "a", encoding="utf-8") as file:
        print(json.dumps(entry if isinstance(entry, int) else asdict(entry)), file=file)


def read(path: Path) -> list[Entry]:
    entries: list[Entry] = []
    for item in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if isinstance(item, int):
            entries[item].raised = True
        else:
            entries.append(Entry(**item | {"part": Part(item["part"])}))
    return entries
