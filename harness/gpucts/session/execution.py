"""The pytest hooks of a process that runs cases."""

import gc
import math
import pickle
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from gpucts.check import Check
from gpucts.devices import Device
from gpucts.engine.health import Unusable
from gpucts.engine.pool import Workers
from gpucts.engine.search_pass import SearchPass
from gpucts.engine.settings import Settings
from gpucts.engine.tester import FAULTS_NOT_ALLOWED, Tester
from gpucts.record import CaseResult, Outcome
from gpucts.registry import subsystem_named
from gpucts.reports.delivery import PROGRESS, Delivery, Notice
from gpucts.session import caseid, internals
from gpucts.session.caseid import CaseId
from gpucts.util.files import write_atomically
from gpucts.util.text import printable
from gpucts.verdict import Verdict

_CHECK = pytest.StashKey[Check]()


class Execution:
    def __init__(self, settings: Settings, workers: Workers, scratch: Path, end: float = math.inf) -> None:
        """`end` is when searching must stop, on the monotonic clock."""
        self.settings, self.workers, self.scratch = settings, workers, scratch
        self.narrowed = False
        """Whether the selection leaves out more of a subsystem than the cases that fault the GPU."""
        self.selections: dict[str, str] = {}
        """Under --shard: each device's `RunRecord.selection`."""
        self.verdict_type = Verdict
        self.passes: dict[pytest.Item, SearchPass] = {}
        """Under --duration: the cases of this process that may get another pass."""
        self.end = end
        self._testers: dict[tuple[str, str], Tester] = {}

    def begin(self, item: pytest.Item) -> Check:
        case = caseid.from_node_id(item.nodeid)
        assert case, f"{item.nodeid} is not a case of a subsystem"
        device = next(device for device in self.settings.devices if device.slug == case.device)
        subsystem, settings = subsystem_named(case.subsystem), self.settings
        for name in self._problems(case):
            pytest.skip(f"the device became unusable: see the error run.{name}")
        tester = partial(Tester, self.workers, subsystem=subsystem, call_timeout=settings.call_timeout)
        if (key := (case.device, case.subsystem)) not in self._testers:
            self._testers[key] = tester(
                device,
                known=settings.defects if settings.grant_known else [],
                switched_off=[] if settings.grant_known else settings.defects,
                scratch=self.scratch,
                allow_faults=settings.allow_gpu_faults,
                verdict_type=self.verdict_type,
            )
        if item.get_closest_marker("faults_gpu") and not self._testers[key].may_fault:
            pytest.skip(FAULTS_NOT_ALLOWED)
        cpu = tester(settings.cpu, known=[]) if settings.cpu else None
        this_pass = self.passes.setdefault(item, SearchPass(end=self.end))
        send = partial(self._send_progress, item)
        item.stash[_CHECK] = check = Check(
            case.case, settings, self._testers[key], lambda: cpu, this_pass, send
        )
        check.begin()
        return check

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        gc.freeze()  # or each full collection walks all modules and cases again
        session.config.add_cleanup(gc.unfreeze)

    @pytest.fixture
    def check(self, request: pytest.FixtureRequest, device: Device) -> Check:
        return self.begin(request.node)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = caseid.from_node_id(item.nodeid)
        if case is None or (report.passed and call.when != "call"):
            return report
        outcome, message, error = Outcome.PASSED, "", call.excinfo.value if call.excinfo else ""
        if isinstance(error, Unusable):
            outcome, message = (
                Outcome.SKIPPED,
                f"the device became unusable: see the error run.{self._give_up(case, error)}",
            )
        elif report.skipped:
            outcome, message = Outcome.SKIPPED, printable(str(error))
        elif report.failed:
            outcome, message = Outcome.ERROR, printable(report.longreprtext)
        if _CHECK in item.stash:
            delivery = item.stash[_CHECK].deliver(outcome, message, report.duration)
            del item.stash[_CHECK]
        else:
            delivery = Delivery(CaseResult(case.case, outcome, message))
        given_up = self._problems(case)
        delivery.narrowed, delivery.problems = self.narrowed, delivery.problems | given_up
        delivery.selection = self.selections.get(case.device, "")
        result = delivery.result
        result.unavailable |= bool(given_up) and result.outcome is Outcome.SKIPPED
        self._plan_next_pass(item, result)
        # pytest's terminal and exit status must agree with the reports.
        if result.outcome.red and not report.failed:
            report.outcome, report.longrepr = "failed", result.message
        elif result.outcome in (Outcome.SKIPPED, Outcome.KNOWN):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, result.message)
            if result.outcome is Outcome.KNOWN:
                report.wasxfail = result.message
        report.gpucts_delivery = pickle.dumps(delivery)  # type: ignore[attr-defined]
        return report

    def send_later_pass(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Reports a later pass. pytest hears only of a failure, and a skip leaves the earlier result."""
        if report.failed:
            internals.log_report(item, report)
        elif hasattr(report, "gpucts_delivery"):
            delivery = pickle.loads(report.gpucts_delivery)
            self._send_progress(item, delivery if report.passed else Notice(problems=delivery.problems))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return (PROGRESS, "", "") if str(report.when) == PROGRESS else None

    def _send_progress(self, item: pytest.Item, delivery: Delivery | Notice) -> None:
        when: Any = PROGRESS
        report = pytest.TestReport(
            item.nodeid, item.location, {}, "passed", None, when, gpucts_delivery=pickle.dumps(delivery)
        )
        internals.log_report(item, report)

    def _plan_next_pass(self, item: pytest.Item, result: CaseResult) -> None:
        """Every case gets a second pass, with its nightly inputs. Only a generated case gets more."""
        this_pass = self.passes.get(item, SearchPass())
        over = result.outcome.red or result.defect or result.unavailable or not self.settings.duration
        if over or (this_pass.number and not (this_pass.generates and result.outcome is Outcome.PASSED)):
            self.passes.pop(item, None)
        elif not this_pass.number:
            this_pass.seconds = result.seconds

    def _give_up(self, case: CaseId, error: Unusable) -> str:
        """Records the run's error and returns its name. Other processes then skip the device too."""
        name = "device" if error.whole_device else f"device.{case.subsystem}"
        if name not in self._problems(case):
            message = printable(f"stopped at {case.case}: {error}")
            self.settings.problems.setdefault(case.device, {})[name] = message
            with suppress(OSError):
                write_atomically(self.scratch / f"{case.device}.{name}", message)
        return name

    def _problems(self, case: CaseId) -> dict[str, str]:
        """Returns the errors of the run that keep this case from running."""
        known = self.settings.problems.get(case.device, {})
        for name in ("device", f"device.{case.subsystem}"):
            if name in known:
                return {name: known[name]}
            if (path := self.scratch / f"{case.device}.{name}").exists():
                return {name: path.read_text(encoding="utf-8")}
        return {}
