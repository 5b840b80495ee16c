"""Keeps the file of pytest's --junitxml option consistent with gpucts's reports.

pytest writes that file at the very end, and only with the cases that it ran. Until then we write it.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from junitparser import JUnitXml

from gpucts.record import RunRecord
from gpucts.reports import junit
from gpucts.session.caseid import CaseId
from gpucts.util.files import write_atomically


def path_of(option: str | None) -> Path | None:
    """Expands the path as pytest does. Returns None for a pipe or /dev/stdout, which only pytest writes."""
    path = Path(os.path.expandvars(option or "")).expanduser()
    is_stream = path.is_fifo() or path.parent in map(Path, ("/dev", "/dev/fd"))
    return path.resolve() if option and not is_stream else None


def write(path: Path, records: Iterable[RunRecord]) -> None:
    write_atomically(path, junit.render(*records))


def complete(path: Path, records: Iterable[RunRecord], failed_in_pytest: set[CaseId]) -> None:
    """Adds the red results that pytest does not know of: errors of the run, and unfinished cases."""
    report = JUnitXml.fromfile(str(path))
    suite = next(iter(report))
    for nameless in [case for case in suite if case.name is None]:  # left by a case's progress reports
        suite.remove_testcase(nameless)
    for record in records:
        red = [case for case in record.cases if case.outcome.red]
        unknown = [case for case in red if CaseId(record.device, case.id) not in failed_in_pytest]
        suite.extend(junit.testcases(replace(record, cases=unknown)))
    suite.update_statistics()
    write_atomically(path, report.tostring())
