"""The pytest hooks that find the cases, and choose and order them."""

import hashlib
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from gpucts import registry
from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.known.entries import KnownDefect
from gpucts.session import caseid, scheduling, selection, traces
from gpucts.session.execution import Execution
from gpucts.subsystem import TORCH_ONLY
from gpucts.util.text import printable


class Collection:
    def __init__(self, execution: Execution) -> None:
        self._execution, self._settings = execution, execution.settings

    @pytest.hookimpl(tryfirst=True)  # so that the device comes first in the node id
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "check" in metafunc.fixturenames:
            metafunc.parametrize("device", self._settings.devices, ids=lambda device: device.slug)
        if traces.FIXTURE in metafunc.fixturenames:
            given = self._settings.traces
            metafunc.parametrize(traces.FIXTURE, [*given.values()], ids=[*given])

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.option.wanted_cases and session.config.pluginmanager.has_plugin("dsession"):
            session.perform_collect()  # checks the ids; xdist would take that error for a crashed process
        return (yield)

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        """Saves the time to import the subsystems that cannot be selected."""
        if collection_path.parent != registry.cases_folder():
            return None
        needed = {each.subsystem for each in config.option.wanted_cases} or {*self._settings.subsystems}
        if needed and collection_path.name not in needed and needed <= {*registry.subsystem_names()}:
            return True
        return None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        if file_path.name == entries.FILE_NAME and file_path.parent.parent == registry.cases_folder():
            name = file_path.parent.name
            return _KnownDefectFile.from_parent(
                parent, path=file_path, execution=self._execution, subsystem=name
            )
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        self._add_outside_cases(session, items)
        if not self._settings.traces:  # pytest makes a skipped case of one that has no parameters
            items[:] = [item for item in items if traces.FIXTURE not in getattr(item, "fixturenames", ())]
        settings = self._settings
        cases = {item: case for item in items if (case := caseid.from_node_id(item.nodeid))}
        for item, case in cases.items():
            item.extra_keyword_matches.add(case.case)
        named = self._named(config.option.wanted_cases, items)
        if settings.subsystems:
            _keep(config, items, {item for item in cases if cases[item].subsystem in settings.subsystems})
        if of_torch := {item for item in cases if self._concerns_only_torch(item, cases[item])}:
            _keep(config, items, set(items) - of_torch)
        if named:
            _keep(config, items, {item for item in items if cases.get(item) in named})
        offered = set(items)
        yield
        left_out = offered.difference(items)
        self._execution.narrowed = any(not item.get_closest_marker("faults_gpu") for item in left_out)
        if settings.shard:
            selected = [cases[item] for item in items if item in cases]
            for device in settings.devices:
                ids = " ".join(sorted(case.case for case in selected if case.device == device.slug))
                self._execution.selections[device.slug] = hashlib.sha256(ids.encode()).hexdigest()[:16]
            ours = scheduling.shard(selected, settings.profile, *settings.shard)
            _keep(config, items, {item for item in cases if cases[item] in ours})

    def _named(self, wanted: Sequence[selection.Wanted], items: list[pytest.Item]) -> set[caseid.CaseId]:
        """Returns the cases that the ids on the command line name. An unknown id is an error of usage."""
        index = selection.Index(item.nodeid for item in items if wanted)
        try:
            index.require_all(wanted)
        except BadInput as error:
            items.clear()  # or the reports would list them all as not run
            raise pytest.UsageError(printable(str(error))) from error
        devices = [device.slug for device in self._settings.devices]
        return {case for each in wanted for case in index.cases(each, devices)}

    def _concerns_only_torch(self, item: pytest.Item, case: caseid.CaseId) -> bool:
        """Returns whether a user's function replaces torch's, and the case does not apply to that."""
        subsystem = registry.subsystem_named(case.subsystem)
        replaced = self._settings.devices[0].implementations.keys() & subsystem.replaceable
        if not (replaced or subsystem.implementations):
            return False
        if isinstance(item, _KnownDefectCase):
            return Path(item.defect.source).is_relative_to(registry.cases_folder())
        return item.get_closest_marker(TORCH_ONLY) is not None

    def _add_outside_cases(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """Collects the subsystems that are not shipped, with node ids that do not depend on their path."""
        given = [folder.resolve() for folder in self._settings.cases]
        search_path = list(sys.path)
        for name in registry.added_names():
            folder = registry.folder_of(name).resolve()
            if folder in given or self._settings.all_paths:
                items[:] = [item for item in items if not item.path.resolve().is_relative_to(folder)]
                if folder.is_file():
                    items += session.genitems(
                        _OperatorFile.from_parent(session, path=folder, nodeid=f"{name}/{name}.py")
                    )
                for path in sorted(folder.glob("test_*.py")):
                    module = pytest.Module.from_parent(session, path=path, nodeid=f"{name}/{path.name}")
                    items += session.genitems(module)
                path, nodeid = folder / entries.FILE_NAME, f"{name}/{entries.FILE_NAME}"
                own: Any = {"execution": self._execution, "subsystem": name}
                items += session.genitems(
                    _KnownDefectFile.from_parent(session, path=path, nodeid=nodeid, **own)
                )
        sys.path[:] = search_path  # pytest has added the folders' parents, which workers would inherit


def _keep(config: pytest.Config, items: list[pytest.Item], kept: set[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


class _OperatorFile(pytest.Module):
    """Collects the cases of an operator in one file. pytest must not import that, since it may need torch."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        self.obj = sys.modules[registry.package_of(self.nodeid.partition("/")[0])]
        return super().collect()


class _KnownDefectFile(pytest.File):
    """Collects one case for each of a subsystem's known defects, whether shipped or from --known."""

    def __init__(self, *, execution: Execution, subsystem: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._execution, self._subsystem = execution, subsystem

    def collect(self) -> Iterator[pytest.Item]:
        settings = self._execution.settings
        named = {each.name for each in self.config.option.wanted_cases}
        for device in settings.devices:
            for defect in settings.defects:
                applies = device.backend in defect.backends or f"{self._subsystem}.known.{defect.id}" in named
                if defect.subsystem == self._subsystem and applies:
                    name = f"known[{device.slug}-{defect.id}]"
                    yield _KnownDefectCase.from_parent(
                        self, name=name, execution=self._execution, defect=defect
                    )


class _KnownDefectCase(pytest.Item):
    def __init__(self, *, execution: Execution, defect: KnownDefect, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._execution, self.defect = execution, defect
        for mark in registry.subsystem_named(defect.subsystem).property_named(defect.witness_property).marks:
            self.add_marker(mark)

    def runtest(self) -> None:
        check = self._execution.begin(self)
        if check.device.backend not in self.defect.backends:  # it was asked for by its id
            pytest.skip(f"known defect {self.defect.id} is listed only for {', '.join(self.defect.backends)}")
        check.witness(self.defect)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
