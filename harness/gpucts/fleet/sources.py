"""Finds the reports in a folder, and loads them one at a time."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from gpucts import reportdir
from gpucts.errors import BadInput
from gpucts.fleet import junitfiles, records
from gpucts.fleet.grouping import group
from gpucts.record import CaseResult, RunRecord

REPLAY_LINE = re.compile(r"\n  replay: gpucts replay .*")
"""In a failure's message. Its path was true where the run took place."""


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
    partner: Path | None = None
    """The JUnit file beside the record."""

    def load(self) -> Report:
        if self.path.suffix.lower() != ".json":
            return Report(junitfiles.as_record(junitfiles.parse(self.path), self.name), str(self.path), {})
        record = records.load(self.path)
        if record.name != self.name:
            raise BadInput(
                f"{self.path}: it is the record of {record.name}, so it must be called "
                f"{reportdir.record_path(Path(), record.name)}; machines are told apart by --label"
            )
        if self.partner:
            self._check_partner(self.partner, record)
        saved = {case.id: self.path.parent / case.reproducer for case in record.cases if case.reproducer}
        return Report(record, str(self.path), saved)

    def _check_partner(self, partner: Path, record: RunRecord) -> None:
        root = junitfiles.parse(partner)
        # A run that was killed between its two writes leaves the JUnit file one step behind, and red.
        if root.find(".//testcase[@name='run.finished']") is None:
            shown = junitfiles.count_cases(root)
            recorded = len(record.cases), sum(case.outcome.red for case in record.cases)
            if shown != recorded:
                raise BadInput(
                    f"{partner}: it has {shown[0]} cases, {shown[1]} of them red, but {self.path.name} has "
                    f"{recorded[0]} and {recorded[1]}; they are not from one run"
                )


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
