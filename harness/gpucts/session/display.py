"""The terminal output of `gpucts run`, which replaces pytest's."""

import io
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TextIO

import pytest
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from gpucts.record import RunRecord
from gpucts.reports.coverage import RUN
from gpucts.session import caseid, conclusion, scheduling, terminal
from gpucts.session.caseid import CaseId
from gpucts.session.first_failures import FirstFailures
from gpucts.session.options import LISTING_OPTIONS
from gpucts.session.reporting import Reporting
from gpucts.session.time_left import TimeLeft
from gpucts.util.text import printable

_SECONDS_BETWEEN_LINES = 30
_NEED_PYTESTS_OUTPUT = ("usepdb", "setupshow", *LISTING_OPTIONS)


class _Discarded(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class Display:
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, soft_wrap=True, markup=False, highlight=False, emoji=False)
        self._reporting: Reporting | None = None
        self._live = Live(
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            auto_refresh=False,
        )
        self._finished = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._began = time.monotonic()
        self._stored: dict[CaseId, float] = {}
        self._time_left = TimeLeft()
        self._alone: set[CaseId] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        option, plugins = session.config.option, session.config.pluginmanager
        reporter = plugins.getplugin("terminalreporter")
        asked = getattr(option, "verbose", 0) > 0 or getattr(option, "durations", None) is not None
        if reporter is None or asked or any(getattr(option, name, False) for name in _NEED_PYTESTS_OUTPUT):
            return
        self._reporting = next((each for each in plugins.get_plugins() if isinstance(each, Reporting)), None)
        if self._reporting:
            type(reporter).__init__(reporter, session.config, _Discarded())
            self._say("\n".join(self._reporting.pytest_report_header()))
            self._reporting.first_failures = FirstFailures(self._say, as_found=True)
            self._watcher.start()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if case := caseid.from_node_id(nodeid):
            self._time_left.start(case, time.monotonic())

    @pytest.hookimpl(tryfirst=True)  # before the diagnosis
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._reporting or not (case := caseid.from_node_id(report.nodeid)):
            return
        if report.when == "call" or not report.passed:
            self._time_left.finish(case, time.monotonic(), report.skipped and not hasattr(report, "wasxfail"))
        if report.failed:
            self._say(f"FAILED {case.case} on {case.device}", "red")

    def conclude(self, status: int) -> None:
        self._finished.set()
        if not self._reporting:
            return
        self._watcher.join()
        if status == pytest.ExitCode.USAGE_ERROR:  # pytest has printed the cause
            return
        records, settings = self._reporting.snapshot(), self._reporting.settings
        self._say("\n".join(["", *terminal.lines(records, with_errors=False), *self._reporting.notes()]))
        for cause, alike in (found := conclusion.failures(records)).items():
            heading, text = conclusion.describe(cause, alike)
            self._say(f"\n{heading}", "bold red")
            self._say(text)
        took = _clock(max(record.seconds for record in records))
        self._say(f"\n{self._reporting.invocation()}; it took {took}; reports are in {settings.report_dir}")
        if known_defects := conclusion.known_defects(records, settings):
            self._say(known_defects)
        last_line = conclusion.last_line(records, found, settings, status)
        self._say(last_line, "bold red" if status or found else "bold green")

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def _watch(self) -> None:
        if not self._console.is_interactive:
            while not self._finished.wait(_SECONDS_BETWEEN_LINES):
                self._say("; ".join(f"{name}: {words}" for name, _, words in self._progress()))
            return
        with self._live:
            while not self._finished.wait(0.5):
                grid = Table.grid(padding=(0, 1))
                for name, share, words in self._progress():
                    grid.add_row(name, ProgressBar(1, share, width=24), words)
                self._live.update(grid, refresh=True)

    def _progress(self) -> Iterator[tuple[str, float, str]]:
        """Yields each device's name, the fraction of the run that is done, and a line of progress."""
        assert self._reporting
        records, spent = self._reporting.snapshot(), time.monotonic() - self._began
        left, about = self._reporting.seconds_left, ""
        if left is None:
            left, about = self._estimate(records), "about "
        for record in records:
            states = [case.state for case in record.cases if case.subsystem != RUN]
            done = len(states) - states.count("not run")
            words = f"{done} of {len(states)} cases, {states.count('failed')} failed"
            if left is None:
                yield record.name, 0, words
            else:
                yield (
                    record.name,
                    spent / (spent + max(left, 0)),
                    f"{words}, {about}{_clock(max(left, 0))} left",
                )

    def _estimate(self, records: Sequence[RunRecord]) -> float | None:
        cases = [CaseId(r.device, case.id) for r in records for case in r.cases if case.subsystem != RUN]
        if len(cases) != len(self._stored):
            self._stored = scheduling.longest_first(cases, records[0].profile)
            self._alone = scheduling.needing_a_whole_gpu(cases, records[0].profile)
        return self._time_left.seconds(self._stored, records[0].scale, time.monotonic(), self._alone)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
