"""The terminal output of `gpucts run`, which replaces pytest's."""

import io
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TextIO

import pytest
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from gpucts.record import Outcome, RunRecord
from gpucts.reports.coverage import RUN
from gpucts.session import caseid, conclusion, scheduling, terminal
from gpucts.session.caseid import CaseId
from gpucts.session.options import LISTING_OPTIONS
from gpucts.session.reporting import Reporting
from gpucts.util.text import printable

_SECONDS_BETWEEN_LINES = 30
_NEED_PYTESTS_OUTPUT = ("usepdb", "trace", "setupshow", *LISTING_OPTIONS)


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
        self._expected: dict[CaseId, float] = {}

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
            self._watcher.start()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._reporting and report.failed and (case := caseid.from_node_id(report.nodeid)):
            self._say(f"FAILED {case.case} on {case.device}", "red")

    def conclude(self, status: int) -> None:
        self._finished.set()
        if not self._reporting:
            return
        self._watcher.join()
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
        """Yields each device's name, the fraction that is done, and a line of progress."""
        assert self._reporting
        spent, left = time.monotonic() - self._began, self._reporting.seconds_left
        for record in self._reporting.snapshot():
            states = [case.state for case in record.cases if case.subsystem != RUN]
            share = self._share_done(record) if left is None else spent / (spent + max(left, 0))
            done = len(states) - states.count("not run")
            words = f"{done} of {len(states)} cases, {states.count('failed')} failed"
            if left is not None:
                words += f", {_clock(max(left, 0))} left"
            elif share:
                words += f", about {_clock(spent / share - spent)} left"
            yield record.name, share, words

    def _share_done(self, record: RunRecord) -> float:
        cases = {CaseId(record.device, case.id): case for case in record.cases if case.subsystem != RUN}
        if not cases.keys() <= self._expected.keys():
            self._expected |= scheduling.longest_first([*cases], record.profile)
        done = sum(
            self._expected[name] for name, case in cases.items() if case.outcome is not Outcome.NOT_RUN
        )
        return done / (sum(map(self._expected.__getitem__, cases)) or 1)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
