"""The pytest hooks of the controlling process, which alone writes reports."""

import pickle
import signal
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import pytest

from gpucts import caseid, coverage, reportdir, summary
from gpucts.check import Delivery
from gpucts.files import write_atomically
from gpucts.record import CaseResult, Outcome, RunRecord, merge_maps
from gpucts.settings import Settings

_CHECKPOINT_SECONDS = 5


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Reporting:
    """Every collected case starts as "not run", so the reports are complete and true at any moment."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = self._written = time.monotonic()
        self._results: dict[str, dict[str, CaseResult]] = {device.slug: {} for device in settings.devices}
        self._problems: dict[str, str] = {}
        self._records = {
            device.slug: RunRecord(
                device=device.slug,
                label=settings.label,
                started=now(),
                profile=settings.profile,
                seed=settings.seed,
                scale=settings.scale,
                shard=settings.shard,
                filtered=settings.filtered,
                required=settings.required,
                environment=dict(device.environment),
            )
            for device in settings.devices
        }
        self._write(finished=False)

    def pytest_report_header(self) -> list[str]:
        return [f"gpucts: {self._invocation()}", *(f"  {device}" for device in self._settings.devices)]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._expect(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._problems["collection"] = report.longreprtext

    def pytest_internalerror(self, excrepr: object) -> None:
        self._problems["internal"] = str(excrepr)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        case = caseid.from_node_id(report.nodeid)
        if case is None:
            return
        if hasattr(report, "gpucts_delivery"):
            delivery: Delivery = pickle.loads(report.gpucts_delivery)
            del report.gpucts_delivery
        elif report.failed:  # xdist speaks for a process that died
            delivery = Delivery(
                CaseResult(case.case, Outcome.CRASHED, report.longreprtext, cause="process lost")
            )
        else:
            return
        self._accept(case, delivery)
        if delivery.result.outcome.red or time.monotonic() - self._written > _CHECKPOINT_SECONDS:
            self._write(finished=False)

    @pytest.hookimpl(tryfirst=True)  # before xdist spends seconds on stopping its processes
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for impatient in (signal.SIGINT, signal.SIGTERM):
            signal.signal(impatient, signal.SIG_IGN)
        red = any(case.outcome.red for record in self._write(finished=True) for case in record.cases)
        stopped_by_maxfail = (
            session.config.option.maxfail and session.testsfailed >= session.config.option.maxfail
        )
        # xdist reports -x as an interruption.
        if (red and session.exitstatus == pytest.ExitCode.OK) or stopped_by_maxfail:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("gpucts")
        for line in summary.lines(self._records.values()):
            terminalreporter.write_line(line)
        terminalreporter.write_line(f"{self._invocation()}; reports are in {self._settings.report_dir}")

    def _invocation(self) -> str:
        return f"profile {self._settings.profile}, seed {self._settings.seed}, scale {self._settings.scale:g}"

    def _expect(self, node_ids: Iterable[str]) -> None:
        for case in filter(None, map(caseid.from_node_id, node_ids)):
            pending = CaseResult(case.case, Outcome.NOT_RUN, "not run: the run ended first", cause="not run")
            self._results[case.device].setdefault(case.case, pending)
        self._write(finished=False)

    def _accept(self, case: caseid.CaseId, delivery: Delivery) -> None:
        results, record = self._results[case.device], self._records[case.device]
        earlier = results.get(case.case)
        if earlier and earlier.outcome.red and earlier.outcome is not Outcome.NOT_RUN:
            # A second word on a case, from its teardown or a rerun, must not hide the first.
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
        for path, content in delivery.files.items():
            write_atomically(self._settings.report_dir / path, content)

    def _write(self, finished: bool) -> Iterable[RunRecord]:
        self._written = time.monotonic()
        for slug, record in self._records.items():
            record.seconds = round(self._written - self._started, 3)
            record.cases = sorted(self._results[slug].values(), key=lambda case: case.id)
            record.cases += [coverage.run_error(name, text) for name, text in self._problems.items()]
            unfinished = coverage.run_error("finished", "the run has not finished, or was killed")
            record.cases += coverage.gaps(record) if finished else [unfinished]
            reportdir.write(self._settings.report_dir, record)
        return self._records.values()
