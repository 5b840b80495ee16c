"""Every use of a private part of pytest, xdist or Hypothesis, each with why no public hook will do."""

from typing import Any, cast

import pytest
from _pytest.runner import runtestprotocol
from hypothesis.internal.conjecture import providers
from xdist.dsession import DSession
from xdist.scheduler import LoadScheduling


def release_option(parser: pytest.Parser, flag: str) -> None:
    """Takes a flag away from pytest. For --trace, the public -p no:debugging would lose --pdb too."""
    parser.optparser._option_string_actions.pop(flag, None)


def run_unreported(item: pytest.Item) -> list[pytest.TestReport]:
    """Runs a case again without telling pytest's reporters.

    The public hook pytest_runtest_protocol always reports, so each pass would count as another test.
    """
    reports = runtestprotocol(item, log=False, nextitem=None)
    item._report_sections.clear()  # captured output would otherwise pile up all night
    return reports


def log_report(item: pytest.Item, report: pytest.TestReport) -> None:
    """Sends a report to the controller. xdist forwards only reports of the case that it handed out last."""
    for plugin in item.config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "WorkerInteractor":
            cast(Any, plugin).item_index = item.session.items.index(item)
    item.ihook.pytest_runtest_logreport(report=report)


class ChoosingScheduler(LoadScheduling):  # type: ignore[misc]
    """xdist's load scheduler, which has no public way to choose the test that a process gets next."""

    def choose(self, node: Any) -> int:
        """Returns one of the indices in `self.pending`."""
        raise NotImplementedError

    def _send_tests(self, node: Any, num: int) -> None:
        for _ in range(min(num, len(self.pending))):
            chosen = self.choose(node)
            self.pending.remove(chosen)
            self.pending.insert(0, chosen)
            super()._send_tests(node, 1)


def start_processes(session: pytest.Session, count: int) -> None:
    """Does what `-n count` does, after the collection. xdist decides before anything is known of the run."""
    config = session.config
    config.option.dist, config.option.tx = "load", ["popen"] * count
    distributed = DSession(config)
    config.pluginmanager.register(distributed, "dsession")
    distributed.pytest_sessionstart(session)


def ignore_constants_in_source() -> None:
    """Stops Hypothesis from drawing the literals of modules outside site-packages. No setting does that.

    Parsing them takes a second in each process, and would give a checkout other inputs than an installation.
    """
    cast(Any, providers).is_local_module_file = lambda path: False


def survive_lost_machines(config: pytest.Config) -> None:
    """Lets the run go on when a lost process cannot be replaced because its machine no longer answers.

    xdist would end the whole run, and calls no hook between that error and the end.
    """
    session: Any = config.pluginmanager.getplugin("dsession")
    if session is None:
        return
    clone = session._clone_node

    def replace_if_reachable(node: Any) -> None:
        try:
            clone(node)
        except (OSError, EOFError) as error:
            session.report_line(f"it cannot be replaced ({error}); going on without it")
            if all(other.shutting_down for other in session.sched.nodes):
                session.sched.pending.clear()  # no process is left to run these, so they stay "not run"

    session._clone_node = replace_if_reachable


def collect_every_file_under_lf(config: pytest.Config) -> None:
    """Makes --lf choose among all cases. pytest skips the files that it cannot find under its root folder.

    It would so lose the failures of --cases whenever a shipped case has failed too. No option stops that.
    """
    if shortcut := config.pluginmanager.get_plugin("lfplugin-collwrapper"):
        config.pluginmanager.unregister(shortcut)
