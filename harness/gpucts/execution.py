"""The pytest hooks of a process that collects and runs cases."""

import pickle
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from gpucts import caseid, known, scheduling
from gpucts.check import Check, Delivery
from gpucts.devices import Device
from gpucts.known import KnownDefect
from gpucts.record import CaseResult, Outcome
from gpucts.settings import Settings
from gpucts.subsystem import cases_folder, subsystem_named
from gpucts.trials import Tester
from gpucts.workers import Workers

_CHECK = pytest.StashKey[Check]()


class Execution:
    def __init__(self, settings: Settings, workers: Workers, scratch: Path) -> None:
        self.settings = settings
        self._workers, self._scratch = workers, scratch
        self._testers: dict[tuple[str, str], Tester] = {}

    def begin(self, item: pytest.Item) -> Check:
        case = caseid.from_node_id(item.nodeid)
        assert case, f"{item.nodeid} is not a case of a subsystem"
        device = next(device for device in self.settings.devices if device.slug == case.device)
        subsystem, settings = subsystem_named(case.subsystem), self.settings
        if (case.device, case.subsystem) not in self._testers:
            defects = settings.defects if settings.grant_known else []
            tester = Tester(self._workers, device, subsystem, defects, settings.call_timeout, self._scratch)
            self._testers[case.device, case.subsystem] = tester

        def cpu() -> Tester | None:
            if settings.cpu is None:
                return None
            return Tester(self._workers, settings.cpu, subsystem, [], settings.call_timeout)

        item.stash[_CHECK] = check = Check(
            case.case, settings, self._testers[case.device, case.subsystem], cpu
        )
        check.begin()
        return check

    @pytest.fixture
    def check(self, request: pytest.FixtureRequest, device: Device) -> Check:
        return self.begin(request.node)

    @pytest.hookimpl(tryfirst=True)  # so that the device comes first in the node id
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "check" in metafunc.fixturenames:
            metafunc.parametrize("device", self.settings.devices, ids=lambda device: device.slug)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        if file_path.name == known.FILE_NAME and file_path.parent.parent == cases_folder():
            return _Witnesses.from_parent(parent, path=file_path, execution=self)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        cases = {item: case for item in items if (case := caseid.from_node_id(item.nodeid))}
        for item, case in cases.items():
            item.extra_keyword_matches.add(case.case)
        yield
        selected = [cases[item] for item in items if item in cases]
        if self.settings.shard:
            ours = scheduling.shard(selected, self.settings.profile, *self.settings.shard)
            config.hook.pytest_deselected(items=[item for item in items if cases.get(item) not in ours])
            items[:] = [item for item in items if cases.get(item) in ours]
        if hasattr(config, "workerinput"):
            order = {
                case: n for n, case in enumerate(scheduling.running_order(selected, self.settings.profile))
            }
            items.sort(key=lambda item: order[cases[item]] if item in cases else -1)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = caseid.from_node_id(item.nodeid)
        if case is None or (report.passed and call.when != "call"):
            return report
        outcome, message = Outcome.PASSED, ""
        if report.skipped:
            outcome, message = Outcome.SKIPPED, str(call.excinfo.value) if call.excinfo else ""
        elif report.failed:
            outcome, message = Outcome.ERROR, report.longreprtext
        if _CHECK in item.stash:
            delivery = item.stash[_CHECK].deliver(outcome, message, report.duration)
            del item.stash[_CHECK]
        else:
            delivery = Delivery(CaseResult(case.case, outcome, message))
        if report.passed and delivery.result.outcome.red:
            report.outcome, report.longrepr = "failed", delivery.result.message
        report.gpucts_delivery = pickle.dumps(delivery)  # type: ignore[attr-defined]
        return report


class _Witnesses(pytest.File):
    """A subsystem's known defects, shipped and local: one case for each."""

    def __init__(self, *, execution: Execution, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._execution = execution

    def collect(self) -> Iterator[pytest.Item]:
        settings = self._execution.settings
        for device in settings.devices:
            for defect in settings.defects:
                if defect.subsystem == self.path.parent.name and device.backend in defect.backends:
                    name = f"known[{device.slug}-{defect.id}]"
                    yield _Witness.from_parent(self, name=name, execution=self._execution, defect=defect)


class _Witness(pytest.Item):
    def __init__(self, *, execution: Execution, defect: KnownDefect, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._execution, self._defect = execution, defect
        for mark in subsystem_named(defect.subsystem).property_named(defect.witness_property).marks:
            self.add_marker(mark)

    def runtest(self) -> None:
        self._execution.begin(self).witness(self._defect)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
