"""Finds the reports in a folder, and loads them one at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpucts.errors import BadInput
from gpucts.fleet import junitfiles
from gpucts.record import CaseResult, RunRecord
from gpucts.reports import loading, replays, reportdir
from gpucts.util.grouping import group


def diagnosis(case: CaseResult) -> str:
    return replays.with_note_replaced(case, None)


@dataclass
class Report:
    record: RunRecord
    origin: str
    """The files that it came from, for messages."""
    reproducers: dict[str, Path]
    """The present path of each case's reproducer, by case id."""

    @cached_property
    def replay_options(self) -> list[str]:
        return replays.options_of(self.record)

    def replay(self, case: CaseResult, options: Sequence[str] | None = None) -> str | None:
        """Returns the command that replays a case, by default on the software that this run tested."""
        path, options = self.reproducers.get(case.id), self.replay_options if options is None else options
        return replays.command(replays.arguments(path, options)) if path and path.is_file() else None


@dataclass(frozen=True)
class Source:
    """One device's files in one folder: a record, a JUnit file, or both."""

    name: str
    path: Path
    """The record if there is one, or else the JUnit file."""
    junit_file: Path | None = None
    """The JUnit file beside the record, if there are both."""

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
    """Returns the reports in `place`, which is one file or a folder. Subfolders are not searched."""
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
