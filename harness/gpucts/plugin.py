"""The pytest plugin. It stays idle unless the conformance cases are among the paths to run."""

import atexit
import gc
import math
import pickle
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from gpucts.engine import registry
from gpucts.engine.pool import Workers
from gpucts.engine.scratch import scratch_folder
from gpucts.session import controller, distribution, options
from gpucts.session.collection import Collection
from gpucts.session.deadline import Deadline
from gpucts.session.execution import Execution
from gpucts.session.rounds import Rounds
from gpucts.worker.linux import die_with_parent

_EXECUTION = pytest.StashKey[Execution]()
_SEARCHING_SHARE, _LONGEST_RUN_OUT = 0.925, 30
"""The rest of a duration, up to so many seconds, is for the last calls to finish."""


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_run_options(parser.getgroup("gpucts").addoption)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "faults_gpu: faults the GPU on purpose; needs --allow-gpu-faults")
    inherited = getattr(config, "workerinput", {}).get("gpucts")
    asking = config.option.help or config.option.markers or config.option.version
    if not inherited and (asking or not (_case_paths(config) or config.option.cases)):
        return
    config.add_cleanup((cleanup := ExitStack()).close)
    option = config.option
    option.profile = option.profile or ("nightly" if option.duration else "smoke")
    deadline, end = None, math.inf
    if not inherited and (limit := min(filter(None, (option.deadline, option.duration)), default=None)):
        # First, so that it ends last.
        deadline = cleanup.enter_context(closing(Deadline(limit, is_duration=limit == option.duration)))
        end = deadline.due - limit + (option.duration or math.inf) * _SEARCHING_SHARE
        end = max(end, deadline.due - _LONGEST_RUN_OUT) if deadline.is_duration else end
    settings, servers, scratch, sent = pickle.loads(inherited) if inherited else (None, None, None, None)
    if sent:  # another machine has another clock
        end = sent[0] if servers is not None else time.monotonic() + sent[0] - sent[1]
    scratch = scratch or cleanup.enter_context(scratch_folder())
    set_hypothesis_home_dir(scratch)
    workers = cleanup.enter_context(closing(Workers(servers, scratch=scratch)))
    if settings:
        if servers is not None:  # the controller's own child, which must not outlast it
            die_with_parent()
            atexit.register(gc.freeze)  # the controller waits for this exit, which is mostly collecting
        registry.add_folders(settings.cases)
        options.set_up(workers, settings.python, settings.call_timeout, settings.devices[0].has_torch)
    else:
        whole = any(registry.cases_folder().resolve().is_relative_to(path) for path in _case_paths(config))
        settings = controller.start(config, workers, cleanup, whole, deadline)
        distribution.keep_temporary_files_in(config, scratch)
    workers.idle_limit = settings.idle_workers
    config.stash[_EXECUTION] = execution = Execution(settings, workers, scratch, end)
    config.pluginmanager.register(execution)
    config.pluginmanager.register(Collection(execution))
    config.pluginmanager.register(Rounds(execution))


def pytest_sessionstart(session: pytest.Session) -> None:
    if _EXECUTION in session.config.stash:
        distribution.survive_lost_machines(session.config)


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
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> distribution.InLanes | None:
    ours = _EXECUTION in config.stash and config.option.dist == "load"
    return distribution.InLanes(config, log, config.stash[_EXECUTION].settings.profile) if ours else None


def _case_paths(config: pytest.Config) -> list[Path]:
    """The arguments that name all the shipped cases or some of them."""
    folder = registry.cases_folder().resolve()
    paths = [
        folder.parent / argument.replace(".", "/")
        if config.option.pyargs and argument.startswith(registry.CASES_PACKAGE)
        else (config.invocation_params.dir / argument).resolve()
        for argument in config.args
    ]
    return [path for path in paths if path.is_relative_to(folder) or folder.is_relative_to(path)]
