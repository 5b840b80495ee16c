"""Starts a run in the controlling process, so that one which cannot start still leaves a red report."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress

import pytest

from gpucts.engine.inventory import Request
from gpucts.engine.pool import Workers
from gpucts.errors import BadInput
from gpucts.reports import reportdir
from gpucts.reports.plaintext import printable
from gpucts.reports.record import RunRecord
from gpucts.session import coverage, distribution, options
from gpucts.session.deadline import Deadline
from gpucts.session.reporting import Reporting, now
from gpucts.session.settings import Settings

_ONLY_LISTING = ("collectonly", "setuponly", "setupplan", "showfixtures")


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
        if any(getattr(option, name) for name in _ONLY_LISTING):
            return decide()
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
    placeholders = _report_no_start(config, "the run ended before its devices were found")
    try:
        settings = decide()
    except BadInput as error:
        with suppress(OSError):
            _report_no_start(config, printable(str(error)))
        raise
    except KeyboardInterrupt:
        if deadline and deadline.reached:
            _report_no_start(config, message := f"{deadline.message}, while its devices were being found")
            pytest.exit(message, pytest.ExitCode.TESTS_FAILED)
        pytest.exit("interrupted while the devices were being found", pytest.ExitCode.INTERRUPTED)
    for name in placeholders:
        reportdir.remove(option.report_dir, name)
    config.pluginmanager.register(Reporting(settings, deadline))
    return settings


def _report_no_start(config: pytest.Config, message: str) -> list[str]:
    """Gives each device that was asked for a report with one error, and returns their names."""
    option, requests = config.option, []
    for text in option.device:
        with suppress(BadInput):  # a misspelt device has no name
            requests.append(Request.parse(text))
    names = []
    for request in requests or [Request("auto")]:
        record = RunRecord(request.likely_slug, option.label, now(), profile=option.profile)
        record.shard, record.cases = option.shard, [coverage.run_error("started", message)]
        reportdir.write(option.report_dir, record)
        names.append(record.name)
    return names
