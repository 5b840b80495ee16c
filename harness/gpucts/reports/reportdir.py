"""The files of a report folder."""

import os
import re
import shutil
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpucts.devices import SLUG
from gpucts.errors import BadInput
from gpucts.record import REPRODUCER_FOLDERS, SCRIPT_SUFFIXES, CaseResult, Outcome, RunRecord
from gpucts.reports import junit, loading
from gpucts.util.files import locked, write_atomically

PREVIOUS, FAILURES = "previous", "failures"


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


@contextmanager
def claimed(folder: Path, label: str | None) -> Iterator[None]:
    """Locks the folder for one label, so that two runs cannot overwrite each other's reports."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".running-{label or ''}"
    with ExitStack() as held:
        try:
            # The run that held the lock may have removed the file since we opened it.
            while not os.fstat(lock := held.enter_context(locked(path, wait=False))).st_nlink:
                pass
        except BlockingIOError:
            raise BadInput(
                f"another run is writing to {folder}{f' as {label}' if label else ''}. "
                "Wait for it, or give this one its own --report-dir or --label"
            ) from None
        with suppress(PermissionError):  # if it is another user's, that run has done this
            os.fchmod(lock, 0o666)  # a killed run leaves the file, and another user may run next
        held.callback(path.unlink, missing_ok=True)
        yield


def retire(folder: Path, label: str | None) -> None:
    """Archives this label's last run, including its reports for devices that have since vanished.

    Records and reproducers move to previous/. JUnit files are deleted, so that CI finds no old green one.
    Saved failures also stay where they are, until `forget_failure` removes them.
    A run that tried no case is deleted, so that it does not replace a real run in previous/.
    """
    own = re.compile(rf"(?:junit|run)-({re.escape(f'{label}-') if label else ''}(?:{SLUG}))\.(?:xml|json)")

    def names_in(place: Path) -> set[str]:
        return {match[1] for path in place.glob("*-*") if (match := own.fullmatch(path.name))}

    last = names_in(folder)
    cases = [case for name in last for case in _cases(folder, name) if case.subsystem != "run"]
    if {case.outcome for case in cases} - {Outcome.NOT_RUN, Outcome.SKIPPED}:
        for name in last | names_in(folder / PREVIOUS):  # previous/ holds that one run, and none before it
            retire_one(folder, name, keep_failures=True)
    else:
        for name in last:
            remove(folder, name)


def retire_one(folder: Path, name: str, keep_failures: bool = False) -> None:
    """Archives one device's run. It moves only files that the record names, and leaves the user's alone."""
    junit_path(folder, name).unlink(missing_ok=True)
    previous = folder / PREVIOUS
    for path in _files(previous, name):
        (previous / path).unlink()
    for path in _files(folder, name):
        (previous / path).parent.mkdir(parents=True, exist_ok=True)
        stays = keep_failures and path.parts[0] == FAILURES
        (shutil.copyfile if stays else os.replace)(folder / path, previous / path)
    for place in (folder, previous):
        for kind in REPRODUCER_FOLDERS:
            with suppress(OSError):  # unless it is empty
                (place / kind / name).rmdir()


def forget_failure(folder: Path, name: str, case: CaseResult, renewed: Container[str]) -> None:
    """Deletes an earlier saved failure once its case has been checked again, except for `renewed` files."""
    if case.outcome not in (Outcome.PASSED, Outcome.FIXED, Outcome.KNOWN) and case.reproducer not in renewed:
        return
    for path in (f"{FAILURES}/{name}/{case.id}{kind}" for kind in (".json", *SCRIPT_SUFFIXES)):
        if path not in renewed:
            with suppress(OSError):
                (folder / path).unlink()
                (folder / FAILURES / name).rmdir()  # unless it holds more


def older_failures(folder: Path, record: RunRecord) -> set[Path]:
    """Returns this device's saved failures from earlier runs."""
    own = {folder / case.reproducer for case in record.cases if case.reproducer}
    return {*(folder / FAILURES / record.name).glob("*.*.json")} - own


def _cases(folder: Path, name: str) -> list[CaseResult]:
    """Returns a record's cases. An unreadable record may be from a real run, so it counts as one error."""
    try:
        return loading.load(path).cases if (path := record_path(folder, name)).exists() else []
    except BadInput:
        return [CaseResult("unreadable", Outcome.ERROR)]


def _files(folder: Path, name: str) -> list[Path]:
    """Returns the paths of a run's reproducers, scripts and record, relative to the folder."""
    saved = {Path(case.reproducer) for case in _cases(folder, name) if case.reproducer}
    paths = [path.with_suffix(kind) for path in saved for kind in (".json", *SCRIPT_SUFFIXES)]
    return [path for path in (*paths, record_path(Path(), name)) if (folder / path).is_file()]
