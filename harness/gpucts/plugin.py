"""The pytest plugin. It stays idle unless the conformance cases are among the paths to run."""

import argparse
import atexit
import gc
import math
import os
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from gpucts import registry
from gpucts.engine.pool import Workers
from gpucts.engine.scratch import scratch_folder
from gpucts.errors import never_raise_warnings
from gpucts.session import bad_usage, controller, distribution, internals, options, selection
from gpucts.session.collection import Collection
from gpucts.session.deadline import Deadline
from gpucts.session.execution import Execution
from gpucts.session.passes import Passes
from gpucts.util.text import printable
from gpucts.worker.linux import die_with_parent

_CONFIGURED = pytest.StashKey[bool]()
_EXECUTION = pytest.StashKey[Execution]()
_SEARCHING_SHARE, _LONGEST_RUN_OUT = 0.925, 30
"""Searching takes this share of --duration. The rest, up to this many seconds, lets the last calls finish."""


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    internals.release_option(parser, "--trace")
    options.add_internal_options(parser.addoption)
    options.add_run_options(parser.getgroup("gpucts").addoption)
    parser.addoption("--parallel-by-default", action="store_true", help=argparse.SUPPRESS)
    config: Any = pluginmanager.get_plugin("pytestconfig")
    config.add_cleanup(partial(_report_bad_usage, config))  # pytest calls no hook for a bad command line


def _report_bad_usage(config: pytest.Config) -> None:
    if _CONFIGURED in config.stash or not (error := sys.exc_info()[1]):
        return
    option, words = bad_usage.read_leniently(config)
    paths = [word for word in words if os.path.exists(word.partition("::")[0])]
    paths = paths or config.getini("testpaths") or ["."]
    if option.cases or registry.CASES_PACKAGE in words or _case_paths(config, paths):
        bad_usage.report(option, words, printable(bad_usage.cause_in(str(error))))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "faults_gpu: faults the GPU on purpose; needs --allow-gpu-faults")
    config.addinivalue_line("markers", "torch_only: checks a convention of torch's; left out under --impl")
    selection.take_ids(config)
    config.stash[_CONFIGURED] = True
    inherited = getattr(config, "workerinput", {}).get("gpucts")
    asking = config.option.help or config.option.markers or config.option.version
    if not inherited and (asking or not (_case_paths(config, config.args) or config.option.cases)):
        return
    config.add_cleanup((cleanup := ExitStack()).close)
    option, early = config.option, config.known_args_namespace
    never_raise_warnings()
    early.pythonwarnings = [each for each in early.pythonwarnings or () if not each.startswith("error")]
    option.profile = option.profile or ("nightly" if option.duration else "smoke")
    deadline, end = None, math.inf
    if not inherited and (limit := min(filter(None, (option.deadline, option.duration)), default=None)):
        # Entered first, so that it is closed last.
        deadline = cleanup.enter_context(closing(Deadline(limit, is_duration=limit == option.duration)))
        end = deadline.due - limit + (option.duration or math.inf) * _SEARCHING_SHARE
        end = max(end, deadline.due - _LONGEST_RUN_OUT) if deadline.is_duration else end
    settings, servers, scratch, sent = pickle.loads(inherited) if inherited else (None, None, None, None)
    if sent:  # another machine has another clock
        end = sent[0] if servers is not None else time.monotonic() + sent[0] - sent[1]
    scratch = scratch or cleanup.enter_context(scratch_folder())
    set_hypothesis_home_dir(scratch)
    internals.ignore_constants_in_source()
    workers = cleanup.enter_context(closing(Workers(servers, scratch=scratch)))
    if settings:
        if servers is not None:  # a local child of the controller, which must not outlive it
            die_with_parent()
            atexit.register(gc.freeze)  # skips the slow last collection, which the controller waits for
        registry.add_folders(settings.cases)
        options.set_up(workers, settings.python, settings.call_timeout, settings.devices[0].has_torch)
    else:
        paths = _case_paths(config, config.args)
        whole = any(registry.cases_folder().resolve().is_relative_to(path) for path in paths)
        settings = controller.start(config, workers, cleanup, whole, deadline)
        distribution.keep_temporary_files_in(config, scratch)
    workers.idle_limit = settings.idle_workers
    config.stash[_EXECUTION] = execution = Execution(settings, workers, scratch, end)
    config.pluginmanager.register(execution)
    config.pluginmanager.register(Collection(execution))
    if not inherited and not options.only_lists(option):
        config.pluginmanager.register(distribution.ParallelByDefault(settings))
    if settings.duration and not options.only_lists(option):
        config.pluginmanager.register(Passes(execution))


def pytest_sessionstart(session: pytest.Session) -> None:
    if _EXECUTION in session.config.stash:
        internals.survive_lost_machines(session.config)
        internals.collect_every_file_under_lf(session.config)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if execution := node.config.stash.get(_EXECUTION, None):
        spec = node.gateway.spec
        alike = spec.popen and not (spec.via or spec.python or spec.chdir or spec.env)
        shared = (execution.workers.addresses(), execution.scratch) if alike else (None, None)
        node.workerinput["gpucts"] = pickle.dumps(
            (execution.settings, *shared, (execution.end, time.monotonic()))
        )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> distribution.GroupScheduler | None:
    ours = _EXECUTION in config.stash and config.option.dist == "load"
    return (
        distribution.GroupScheduler(config, log, config.stash[_EXECUTION].settings.profile) if ours else None
    )


def _case_paths(config: pytest.Config, arguments: Sequence[str]) -> list[Path]:
    """Returns the path arguments that include some or all of the shipped cases."""
    folder = registry.cases_folder().resolve()
    paths = [
        folder.parent / argument.replace(".", "/")
        if config.option.pyargs and argument.startswith(registry.CASES_PACKAGE)
        else (config.invocation_params.dir / argument).resolve()
        for argument in arguments
    ]
    return [path for path in paths if path.is_relative_to(folder) or folder.is_relative_to(path)]
