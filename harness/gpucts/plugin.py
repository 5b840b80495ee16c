"""The pytest plugin. It stays idle unless the conformance cases are among the paths to run."""

import pickle
import signal
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from gpucts import coverage, options, reportdir, spreading
from gpucts.devices import Request
from gpucts.errors import BadInput
from gpucts.execution import Execution
from gpucts.record import RunRecord
from gpucts.reporting import Reporting, now
from gpucts.settings import Settings
from gpucts.subsystem import CASES_PACKAGE, cases_folder
from gpucts.workers import Workers

_SETTINGS = pytest.StashKey[Settings]()
_WORKERS = pytest.StashKey[Workers]()
_SCRATCH = pytest.StashKey[Path]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_run_options(parser.getgroup("gpucts").addoption)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "faults_gpu: faults the GPU on purpose, which the kernel log will show"
    )
    inherited = getattr(config, "workerinput", {}).get("gpucts")
    asking = config.option.help or config.option.markers or config.option.version
    if not inherited and (asking or not _case_paths(config)):
        return
    settings, servers, scratch = pickle.loads(inherited) if inherited else (None, None, None)
    config.stash[_WORKERS] = workers = Workers(servers)
    config.add_cleanup(workers.close)
    if scratch is None:
        folder = tempfile.TemporaryDirectory(prefix="gpucts-")
        config.add_cleanup(folder.cleanup)
        scratch = Path(folder.name)
    config.stash[_SCRATCH] = scratch
    set_hypothesis_home_dir(scratch)
    if settings:
        workers.warm_up(settings.devices[0].has_torch)
    else:
        settings = _start_controller(config, workers)
    config.stash[_SETTINGS] = settings
    config.pluginmanager.register(Execution(settings, workers, scratch))


def pytest_sessionstart(session: pytest.Session) -> None:
    if _SETTINGS in session.config.stash:
        spreading.survive_lost_machines(session.config)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if _SETTINGS in node.config.stash:
        stash, spec = node.config.stash, node.gateway.spec
        alike = spec.popen and not (spec.via or spec.python or spec.chdir or spec.env)
        shared = (stash[_WORKERS].addresses(), stash[_SCRATCH]) if alike else (None, None)
        node.workerinput["gpucts"] = pickle.dumps((stash[_SETTINGS], *shared))


def _case_paths(config: pytest.Config) -> list[Path]:
    """The arguments that name all the cases or some of them."""
    folder = cases_folder().resolve()
    paths = [
        folder.parent / argument.replace(".", "/")
        if config.option.pyargs and argument.startswith(CASES_PACKAGE)
        else (config.invocation_params.dir / argument).resolve()
        for argument in config.args
    ]
    return [path for path in paths if path.is_relative_to(folder) or folder.is_relative_to(path)]


def _start_controller(config: pytest.Config, workers: Workers) -> Settings:
    for stop in (signal.SIGINT, signal.SIGTERM):
        before = signal.signal(stop, signal.default_int_handler)
        config.add_cleanup(partial(_restore_handler, stop, before))
    option = config.option
    whole = any(cases_folder().resolve().is_relative_to(path) for path in _case_paths(config))
    selectors = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
    filtered = not whole or any(getattr(option, name, None) for name in selectors)
    reports = not any(
        getattr(option, name) for name in ("collectonly", "setuponly", "setupplan", "showfixtures")
    )
    spreading.prepare(config)
    try:
        if not reports:
            return options.decide(option, workers, filtered)
        reportdir.retire(option.report_dir, option.label)
        placeholders = _report_no_start(config, "the run ended before its devices were found")
        try:
            settings = options.decide(option, workers, filtered)
        except BadInput as error:
            _report_no_start(config, str(error))
            raise
        for name in placeholders:
            reportdir.remove(option.report_dir, name)
        config.pluginmanager.register(Reporting(settings))
        return settings
    except BadInput as error:
        raise pytest.UsageError(str(error)) from error
    except OSError as error:
        raise pytest.UsageError(
            f"cannot start a run with --report-dir {option.report_dir}: {error}"
        ) from error


def _restore_handler(number: int, handler: Any) -> None:
    signal.signal(number, handler)


def _report_no_start(config: pytest.Config, message: str) -> list[str]:
    """Gives each device that was asked for a report with one error, and returns their names."""
    option, names = config.option, []
    for text in option.device or ["auto"]:
        with suppress(BadInput):  # a misspelt device has no report to name
            record = RunRecord(Request.parse(text).likely_slug, option.label, now(), profile=option.profile)
            record.shard, record.cases = option.shard, [coverage.run_error("started", message)]
            reportdir.write(option.report_dir, record)
            names.append(record.name)
    return names
