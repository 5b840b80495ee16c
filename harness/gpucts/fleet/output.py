"""Writes a page or a summary, but never over a file that something else wrote."""

import re
from pathlib import Path

from gpucts.errors import BadInput

_OPENING_BYTES = 2048


def write(path: Path, text: str, opening: bytes) -> None:
    """Writes the file, unless it exists and does not start with the pattern `opening`.

    Writes in place, so that a link or a pipe such as /dev/stdout stays what it is.
    """
    if path.is_dir() or path.resolve().suffix.lower() in (".xml", ".json", ".py"):
        raise BadInput(f"{path}: this option names the page itself, not a folder, report or reproducer")
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if not re.match(opening, file.read(_OPENING_BYTES), re.DOTALL):
                    raise BadInput(f"{path}: it holds something else; name a new file, or delete it first")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
