"""Keeps the file of pytest's own --junitxml as true as our reports.

pytest writes it last, and knows only the cases that it ran. Until then the file holds our reports.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from junitparser import JUnitXml

from gpucts.reports import junit
from gpucts.reports.files import write_atomically
from gpucts.reports.record import RunRecord
from gpucts.session.caseid import CaseId


def path_of(option: str | None) -> Path | None:
    """As pytest reads it. A pipe, or a stream such as /dev/stdout, is left to pytest alone."""
    path = Path(os.path.expandvars(option or "")).expanduser()
    is_stream = path.is_fifo() or path.parent in map(Path, ("/dev", "/dev/fd"))
    return path.resolve() if option and not is_stream else None


def write(path: Path, records: Iterable[RunRecord]) -> None:
    write_atomically(path, junit.render(*records))


def complete(path: Path, records: Iterable[RunRecord], failed_in_pytest: set[CaseId]) -> None:
    """Adds what is red and unknown to pytest: the errors of the run, and cases that did not finish."""
    report = JUnitXml.fromfile(str(path))
    suite = next(iter(report))
    for nameless in [case for case in suite if case.name is None]:  # from a case's progress
        suite._elem.remove(nameless._elem)
    for record in records:
        red = [case for case in record.cases if case.outcome.red]
        unknown = [case for case in red if CaseId(record.device, case.id) not in failed_in_pytest]
        suite.extend(junit.testcases(replace(record, cases=unknown)))
    suite.update_statistics()
    write_atomically(path, report.tostring())
