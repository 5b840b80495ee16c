"""Finds the reports in a folder, and loads them one at a time."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from gpucts.errors import BadInput
from gpucts.fleet import junitfiles
from gpucts.fleet.grouping import group
from gpucts.reports import loading, reportdir
from gpucts.reports.record import CaseResult, RunRecord

REPLAY_LINE = re.compile(r"\n  replay: gpucts replay .*")
"""In a failure's message. Its path was true where the run took place."""


def diagnosis(case: CaseResult) -> str:
    return REPLAY_LINE.sub("", case.message)


def replay_command(path: Path) -> str:
    return f"gpucts replay {'./' * str(path).startswith('-')}{shlex.quote(str(path))}"


@dataclass
class Report:
    record: RunRecord
    origin: str
    """The files that it came from, for messages."""
    reproducers: dict[str, Path]
    """By case id: where the file should be now."""

    def replay(self, case: CaseResult) -> str | None:
        path = self.reproducers.get(case.id)
        return replay_command(path) if path and path.is_file() else None


@dataclass(frozen=True)
class Source:
    """One device's files in one folder: a record, a JUnit file, or both."""

    name: str
    path: Path
    """The record if there is one."""
    junit_file: Path | None = None
    """The one beside the record."""

    def load(self) -> Report:
        if self.path.suffix.lower() != ".json":
            return Report(junitfiles.as_record(junitfiles.parse(self.path), self.name), str(self.path), {})
        record = loading.load(self.path)
        if record.name != self.name:
            raise BadInput(
                f"{self.path}: it is the record of {record.name}, so it must be called "
                f"{reportdir.record_path(Path(), record.name)}; machines are told apart by --label"
            )
        if self.junit_file:
            junitfiles.check_agreement(self.junit_file, record)
        saved = {case.id: self.path.parent / case.reproducer for case in record.cases if case.reproducer}
        return Report(record, str(self.path), saved)


def find(place: Path) -> list[Source]:
    """`place` is a report folder, whose subfolders are not searched, or one file."""
    try:
        if not place.is_dir():
            place.stat()
            return [_source(place)]
        files = [path for path in sorted(place.iterdir()) if _is_report(path)]
    except OSError as error:
        raise BadInput(f"{place}: {error.strerror}") from error
    if not files:
        raise BadInput(f"{place}: holds no run-*.json and no *.xml; subfolders are not searched")
    return list(dict.fromkeys(map(_source, files)))


def write_output(path: Path, text: str) -> None:
    """Writes in place, so that a link or a pipe such as /dev/stdout stays what it is."""
    if path.is_dir() or path.resolve().suffix.lower() in (".xml", ".json", ".py"):
        raise BadInput(f"{path}: this option names the page itself, not a folder, report or reproducer")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def by_name(sources: list[Source]) -> dict[str, list[Source]]:
    return dict(sorted(group((source.name, source) for source in sources).items()))


def _is_report(path: Path) -> bool:
    return bool(re.fullmatch(r"run-.*\.json|[^.].*\.xml", path.name, re.IGNORECASE)) and not path.is_dir()


def _source(path: Path) -> Source:
    is_record = path.suffix.lower() == ".json"
    stem = path.stem.removeprefix("run-" if is_record else "junit-")
    name = re.sub(r"^\W+|[^\w.-]+", "_", stem) or "junit"
    record, junit = reportdir.record_path(path.parent, name), reportdir.junit_path(path.parent, name)
    if path in (record, junit) and record.exists() and junit.exists():
        return Source(name, record, junit)
    return Source(name, path)
