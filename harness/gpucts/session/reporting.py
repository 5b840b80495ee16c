"""The pytest hooks of the controlling process, which alone writes reports."""

import pickle
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pytest

from gpucts.engine.settings import Settings
from gpucts.record import CaseResult, Outcome, RunRecord, merge_maps
from gpucts.reports import coverage, reportdir
from gpucts.reports.delivery import PROGRESS, Delivery, Notice
from gpucts.session import caseid, conclusion, distribution, junitxml, terminal
from gpucts.session.deadline import Deadline
from gpucts.session.first_failures import FirstFailures
from gpucts.util.files import write_atomically
from gpucts.util.text import counted, printable

_NOT_RUN = "not run: the run ended first"
_CUT_OFF = "the duration ended before it finished"
_WRITING_SHARE = 0.05
"""The largest share of the run's time to spend on rewriting reports. A red result is written at once."""


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Reporting:
    """Every collected case starts as "not run", so the reports are complete and true at any moment."""

    def __init__(
        self, settings: Settings, deadline: Deadline | None = None, pytests_file: Path | None = None
    ) -> None:
        """`pytests_file` is the path given with --junitxml."""
        self.settings, self._deadline, self._pytests_file = settings, deadline, pytests_file
        self.first_failures: FirstFailures | None = None
        self._in_flight: dict[caseid.CaseId, Notice] = {}
        self._failed_in_pytest: set[caseid.CaseId] = set()
        self._started = self._next_write = time.monotonic()
        self._results: dict[str, dict[str, CaseResult]] = {device.slug: {} for device in settings.devices}
        self._problems = {slug: dict(settings.problems.get(slug, {})) for slug in self._results}
        self._advice = {defect.advice.case_id: defect.advice for defect in settings.defects}
        self._lock = threading.RLock()
        self._checkpoint: threading.Timer | None = None
        self._finished = False
        self._interim: set[caseid.CaseId] = set()
        self._unwritten: dict[Path, OSError] = {}
        partial = bool(settings.subsystems or settings.marks)
        shared = {name: getattr(settings, name) for name in ("label", "profile", "seed", "scale", "shard")}
        shared |= {"started": now(), "required": settings.required, "filtered": settings.filtered or partial}
        shared["whole_subsystems"] = partial and not settings.filtered
        self._records = {
            device.slug: RunRecord(device.slug, environment=dict(device.environment), **shared)
            for device in settings.devices
        }
        for record in self._completed():
            reportdir.write(settings.report_dir, record)
        if deadline:
            deadline.finish_reports = lambda: int(self._finish())
            deadline.verdict = self._last_line

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if reporter := session.config.pluginmanager.getplugin("terminalreporter"):
            reporter.stats[PROGRESS] = deque(maxlen=0)  # it would keep every report of a whole night
            # While a case runs, pytest would capture what is written.
            self.first_failures = self.first_failures or FirstFailures(reporter.write_line, as_found=False)

    def snapshot(self) -> list[RunRecord]:
        with self._lock:
            return [replace(record) for record in self._completed()]

    def pytest_report_header(self) -> list[str]:
        devices = [f"  {device}" for device in self.settings.devices]
        source = f", settings from {self.settings.config_file}" if self.settings.config_file else ""
        return [f"gpucts: {self.invocation()}{source}", *devices]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._expect(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._note_problem("collection", report.longreprtext)

    def pytest_internalerror(self, excrepr: object) -> None:
        self._note_problem("internal", str(excrepr))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error and self.settings.duration and not self._finished:  # after its last case, no report says so
            self._note_problem("internal", f"a process of the run was lost: {error}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        case = caseid.from_node_id(report.nodeid)
        if case is None:
            return
        if report.failed:
            self._failed_in_pytest.add(case)
        if hasattr(report, "gpucts_delivery"):
            delivery: Delivery | Notice = pickle.loads(report.gpucts_delivery)
            del report.gpucts_delivery
        elif report.failed:  # xdist made this report for a process that died
            lost = CaseResult(case.case, Outcome.CRASHED, report.longreprtext, cause="process lost")
            delivery = Delivery(lost)
        else:
            return
        with self._lock:
            self._in_flight.pop(case, None)
            self._problems[case.device] = delivery.problems | self._problems[case.device]
            if isinstance(delivery, Notice):
                if delivery.in_flight:
                    self._in_flight[case] = delivery
                return
            self._accept(case, delivery)
            if self.first_failures and delivery.result.outcome.red:
                is_last = not (self.settings.duration or self._interim) and self._each_case_ran()
                self.first_failures.show(case, delivery, is_last)
            # The next case may hang until the run is killed, so a result must not wait for another.
            delay = self._next_write - time.monotonic()
            if delivery.result.outcome.red or delay <= 0:
                self._write()
            elif self._checkpoint is None:
                self._checkpoint = threading.Timer(delay, self._write)
                self._checkpoint.daemon = True
                self._checkpoint.start()

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # before xdist spends seconds on stopping its processes
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        for stop in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl-C must not lose the reports
            signal.signal(stop, signal.SIG_IGN)
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR:  # such as an unknown id
            self._note_problem("started", str(sys.exc_info()[1]))
        red, option = self._finish(), session.config.option
        # xdist reports -x as an interruption.
        stopped = (option.maxfail and session.testsfailed >= option.maxfail) or self._out_of_time
        if stopped or session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if red else pytest.ExitCode.OK
        if self._out_of_time:
            distribution.stop_without_waiting(session.config)
        status = session.exitstatus
        if self._deadline:
            self._deadline.finish_reports = lambda: status

        def keep_red() -> None:
            """Another plugin may have turned the status to 0."""
            session.exitstatus = session.exitstatus or status

        session.config.add_cleanup(keep_red)
        yield
        if self._pytests_file:
            junitxml.complete(self._pytests_file, self._records.values(), self._failed_in_pytest)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("gpucts")
        lines = [*terminal.lines(self._records.values()), *self.notes()]
        lines.append(f"{self.invocation()}; reports are in {self.settings.report_dir}")
        if known_defects := conclusion.known_defects([*self._records.values()], self.settings):
            lines.append(known_defects)
        for line in lines:
            terminalreporter.write_line(printable(line))

    def notes(self) -> list[str]:
        folder, notes = self.settings.report_dir, [*self.settings.notes]
        if kept := sum(len(reportdir.older_failures(folder, record)) for record in self._records.values()):
            notes.append(
                f"{folder / reportdir.FAILURES} keeps {counted(kept, 'earlier failure')}, "
                "each until its case has been checked again"
            )
        return notes

    @property
    def seconds_left(self) -> float | None:
        return self._deadline.due - time.monotonic() if self._deadline and self.settings.duration else None

    @property
    def _out_of_time(self) -> bool:
        return self._deadline is not None and self._deadline.reached

    def _finish(self) -> bool:
        """Writes the final reports, and returns whether one is red."""
        with self._lock:
            if self._deadline:
                self._deadline.interruptible = False
                if self._deadline.reached and not (self._deadline.is_duration and self._each_case_ran()):
                    self._deadline.cut_short = True
                    self._note_problem("deadline", self._deadline.message)
            while self._in_flight:
                self._account_for(*self._in_flight.popitem())
            self._finished = True
            self._write()
            return any(case.outcome.red for record in self._completed() for case in record.cases)

    def _account_for(self, case: caseid.CaseId, cut_off: Notice) -> None:
        if cut_off.hang:
            self._accept(case, cut_off.hang)
        else:
            self._results[case.device][case.case].unrun[_CUT_OFF] = 1

    def _last_line(self, status: int) -> str:
        records = self.snapshot()
        found = conclusion.failures(records)
        return printable(conclusion.last_line(records, found, self.settings, status))

    def _each_case_ran(self) -> bool:
        outcomes = [case.outcome for results in self._results.values() for case in results.values()]
        return bool(outcomes) and Outcome.NOT_RUN not in outcomes

    def _note_problem(self, name: str, message: str) -> None:
        with self._lock:
            for problems in self._problems.values():
                problems[name] = message

    def invocation(self) -> str:
        settings = self.settings
        timed = f", duration {settings.duration:g} s" if settings.duration else ""
        return f"profile {settings.profile}, seed {settings.seed}, scale {settings.scale:g}{timed}"

    def _expect(self, node_ids: Iterable[str]) -> None:
        with self._lock:
            for case in filter(None, map(caseid.from_node_id, node_ids)):
                pending = CaseResult(case.case, Outcome.NOT_RUN, _NOT_RUN, cause="not run")
                self._results[case.device].setdefault(case.case, pending)
            self._write()

    def _accept(self, case: caseid.CaseId, delivery: Delivery) -> None:
        results, record = self._results[case.device], self._records[case.device]
        earlier = results.get(case.case)
        superseded = case in self._interim and delivery.result.reproducer
        if delivery.interim:
            self._interim.add(case)
        else:
            self._interim.discard(case)
        if earlier and earlier.outcome.red and earlier.outcome is not Outcome.NOT_RUN and not superseded:
            # A second result for a case, from its teardown or a rerun, must not hide the first failure.
            message = f"{earlier.message}\n{delivery.result.message}".strip()
            results[case.case] = replace(earlier, message=message)
        else:
            results[case.case] = delivery.result
        record.environment |= {f"{case.subsystem}.{key}": value for key, value in delivery.findings.items()}
        if delivery.result.stand_in:
            record.environment[f"{case.subsystem}.stand_in"] = delivery.result.stand_in
        regimes = Counter(record.regimes.get(case.subsystem))
        regimes.update(delivery.regimes)
        record.regimes[case.subsystem] = dict(regimes)
        merge_maps(record.maps, delivery.maps)
        record.whole_subsystems &= not delivery.narrowed
        record.selection = delivery.selection or record.selection
        reportdir.forget_failure(self.settings.report_dir, record.name, results[case.case], delivery.files)
        for path, content in delivery.files.items():
            with self._writing(self.settings.report_dir / path):
                write_atomically(self.settings.report_dir / path, content)

    def _write(self) -> None:
        with self._lock:
            if self._checkpoint:
                self._checkpoint.cancel()
            self._checkpoint, began = None, time.monotonic()
            with self._writing(self.settings.report_dir):
                for record in self._completed():
                    reportdir.write(self.settings.report_dir, record)
            if self._pytests_file:
                with self._writing(self._pytests_file):
                    junitxml.write(self._pytests_file, self._records.values())
            self._next_write = began + min((time.monotonic() - began) / _WRITING_SHARE, 2)

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """On a full disk the run goes on, so that the terminal at least gets the diagnosis."""
        self._unwritten.pop(path, None)
        try:
            yield
        except OSError as error:
            self._unwritten[path] = error

    def _completed(self) -> Iterable[RunRecord]:
        unwritten = [f"cannot write {path}: {error.strerror}" for path, error in self._unwritten.items()]
        for slug, record in self._records.items():
            record.seconds = round(time.monotonic() - self._started, 3)
            record.cases = sorted(self._results[slug].values(), key=lambda case: case.id)
            for case in record.cases:
                case.advice = self._advice.get(case.id)
            problems = self._problems[slug] | ({"reports": unwritten[-1]} if unwritten else {})
            record.cases += [coverage.run_error(name, text) for name, text in problems.items()]
            unfinished = coverage.run_error("finished", "the run has not finished, or was killed")
            record.cases += coverage.gaps(record) if self._finished else [unfinished]
        return self._records.values()
