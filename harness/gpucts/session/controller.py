"""Starts a run in the controlling process. A run that cannot start still leaves a red report."""

import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from gpucts.engine.inventory import Request
from gpucts.engine.pool import Workers
from gpucts.engine.settings import Settings
from gpucts.errors import BadInput
from gpucts.record import RunRecord
from gpucts.reports import coverage, reportdir
from gpucts.session import distribution, junitxml, options
from gpucts.session.deadline import Deadline
from gpucts.session.reporting import Reporting, now
from gpucts.util.text import printable

_NO_START = "the run ended before its devices were found"


def start(
    config: pytest.Config, workers: Workers, cleanup: ExitStack, all_paths: bool, deadline: Deadline | None
) -> Settings:
    option = config.option
    for stop in (signal.SIGINT, signal.SIGTERM):
        cleanup.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))

    def decide() -> Settings:
        distribution.prepare(config)
        return distribution.fitted(config, options.decide(option, workers, all_paths))

    try:
        if options.only_lists(option):
            return decide()
        replace_junitxml(option, _NO_START)
        cleanup.enter_context(reportdir.claimed(option.report_dir, option.label))
        return _start_reporting(config, decide, deadline)
    except BadInput as error:
        raise pytest.UsageError(printable(str(error))) from error
    except OSError as error:
        raise pytest.UsageError(
            f"cannot start a run with --report-dir {option.report_dir}: {error}"
        ) from error


def _start_reporting(
    config: pytest.Config, decide: Callable[[], Settings], deadline: Deadline | None
) -> Settings:
    option = config.option
    reportdir.retire(option.report_dir, option.label)
    placeholders = report_no_start(option, _NO_START)
    try:
        settings = decide()
    except BadInput as error:
        with suppress(OSError):
            report_no_start(option, printable(str(error)))
        raise
    except KeyboardInterrupt:
        if deadline and deadline.reached:
            report_no_start(option, message := f"{deadline.message}, while its devices were being found")
            pytest.exit(message, pytest.ExitCode.TESTS_FAILED)
        pytest.exit("interrupted while the devices were being found", pytest.ExitCode.INTERRUPTED)
    for name in placeholders:
        reportdir.remove(option.report_dir, name)
    config.pluginmanager.register(Reporting(settings, deadline, _pytests_file(option)))
    return settings


def report_no_start(option: Namespace, message: str) -> list[str]:
    """Writes a report with one error for each requested device, and returns the reports' names."""
    replace_junitxml(option, message)
    records = _not_started(option, message)
    for record in records:
        record.label, record.profile, record.shard = option.label, option.profile, option.shard
        reportdir.write(option.report_dir, record)
    return [record.name for record in records]


def replace_junitxml(option: Namespace, message: str) -> None:
    """Writes the error to the --junitxml file, where pytest would leave the last run's results."""
    if path := _pytests_file(option):
        junitxml.write(path, _not_started(option, message))


def _pytests_file(option: Namespace) -> Path | None:
    return junitxml.path_of(getattr(option, "xmlpath", None))


def _not_started(option: Namespace, message: str) -> list[RunRecord]:
    requests = []
    for text in option.device:
        with suppress(BadInput):  # a misspelt device has no name
            requests.append(Request.parse(text))
    return [
        RunRecord(request.likely_slug, started=now(), cases=[coverage.run_error("started", message)])
        for request in requests or [Request("auto")]
    ]
