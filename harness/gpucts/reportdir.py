"""The files of a report folder."""

import re
import shutil
from pathlib import Path

from gpucts import junit
from gpucts.devices import SLUG
from gpucts.files import write_atomically
from gpucts.record import RunRecord

PREVIOUS = "previous"
REPRODUCER_FOLDERS = ("failures", "known")


def junit_path(folder: Path, name: str) -> Path:
    return folder / f"junit-{name}.xml"


def record_path(folder: Path, name: str) -> Path:
    return folder / f"run-{name}.json"


def write(folder: Path, record: RunRecord) -> None:
    write_atomically(record_path(folder, record.name), record.to_json())
    write_atomically(junit_path(folder, record.name), junit.render(record))


def remove(folder: Path, name: str) -> None:
    junit_path(folder, name).unlink(missing_ok=True)
    record_path(folder, name).unlink(missing_ok=True)


def retire(folder: Path, label: str | None) -> None:
    """Clears away this label's last run, also for devices that have since vanished.

    Records and reproducers move to previous/. JUnit files go, so that no glob finds an old green one.
    """
    own = re.compile(
        rf"(?:junit-|run-)?({re.escape(f'{label}-') if label else ''}(?:{SLUG}))(?:\.xml|\.json)?"
    )

    def names_in(place: Path) -> set[str]:
        return {match[1] for path in place.glob("*-*") if (match := own.fullmatch(path.name))}

    if last := names_in(folder):
        for name in last | names_in(
            folder / PREVIOUS
        ):  # previous/ must hold that one run, and none before it
            retire_one(folder, name)


def retire_one(folder: Path, name: str) -> None:
    junit_path(folder, name).unlink(missing_ok=True)
    for path in (record_path(folder, name), *(folder / kind / name for kind in REPRODUCER_FOLDERS)):
        kept = folder / PREVIOUS / path.relative_to(folder)
        shutil.rmtree(kept, ignore_errors=True)
        kept.unlink(missing_ok=True)
        if path.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.replace(kept)
