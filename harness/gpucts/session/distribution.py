"""How the cases are spread over processes, where pytest-xdist's defaults do not suit a fleet."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import pytest
from xdist.scheduler import LoadScheduling

from gpucts.engine import limits
from gpucts.errors import BadInput
from gpucts.session import caseid
from gpucts.session.caseid import CaseId
from gpucts.session.scheduling import Dealer
from gpucts.session.settings import Settings

_RERUN = "a rerun would hide a flaky defect; each failure is already run again, and called flaky if it is"
_REFUSED = {
    "reruns": ("--reruns", _RERUN),
    "force_reruns": ("--force-reruns", _RERUN),
    "retries": ("--retries", _RERUN),
    "forked": ("--forked", "calls already run in workers, which a crash or a hang costs alone"),
    "flake_finder_enable": ("--flake-finder", "--scale and --seed give more and other examples"),
}
"""Options of other plugins, under which a case's result would be lost or overwritten."""


def prepare(config: pytest.Config) -> None:
    option = config.option
    for name, (flag, reason) in _REFUSED.items():
        if getattr(option, name, None):
            raise BadInput(f"{flag} cannot be used: {reason}")
    if getattr(option, "dist", "") == "each" or getattr(option, "count", 1) > 1:
        raise BadInput("--dist each and --count cannot be used: a report holds each case once")
    if getattr(option, "tx", None) and option.dist == "no":
        option.dist = "load"  # xdist would ignore --tx and run everything here
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each process spins a thread on every core
    if getattr(option, "maxschedchunk", 1) is None:
        option.maxschedchunk = 1  # cases come longest first, so a batch of them would be lopsided


def fitted(config: pytest.Config, settings: Settings) -> Settings:
    """Lowers -n, and the workers that each process keeps, to what the cards and the host can hold."""
    option, devices = config.option, settings.devices
    wanted = getattr(option, "numprocesses", None) or 1
    if limits.card_fit(devices).cases <= wanted:
        settings = replace(settings, idle_workers=1)
    with_card = any(device.library and not device.stand_in for device in devices)
    fit = min(limits.card_fit(devices, settings.idle_workers), limits.host_fit(with_card))
    if (cases := max(fit.cases, 1)) >= wanted:
        return settings
    option.numprocesses, option.tx = cases, ["popen"] * cases
    return replace(settings, notes=[f"-n {wanted} is lowered to {cases}: {fit.reason}"])


class InLanes(LoadScheduling):  # type: ignore[misc]
    """Lets the dealer choose each case. Other tests go first."""

    def __init__(self, config: pytest.Config, log: Any, profile: str) -> None:
        super().__init__(config, log)
        self._profile = profile

    @cached_property
    def _cases(self) -> list[CaseId | None]:
        return [caseid.from_node_id(name) for name in self.collection]

    @cached_property
    def _dealer(self) -> Dealer:
        return Dealer([*filter(None, self._cases)], self._profile)

    def _send_tests(self, node: Any, num: int) -> None:
        for _ in range(min(num, len(self.pending))):
            waiting: dict[Any, int] = {self._cases[number]: number for number in self.pending}
            chosen = waiting[None if None in waiting else self._dealer.choose(node, waiting)]
            self.pending.sort(key=chosen.__ne__)
            super()._send_tests(node, 1)


def keep_temporary_files_in(config: pytest.Config, scratch: Path) -> None:
    """xdist makes a folder for each process, which pytest would keep for three runs."""
    config.option.basetemp = config.option.basetemp or str(scratch / "pytest")


def log(item: pytest.Item, report: pytest.TestReport) -> None:
    """xdist forwards only the reports of the case that it has handed out last."""
    for plugin in item.config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "WorkerInteractor":
            cast(Any, plugin).item_index = item.session.items.index(item)
    item.ihook.pytest_runtest_logreport(report=report)


def kill_processes(config: pytest.Config) -> None:
    """xdist would give each ten seconds to finish its case."""
    session: Any = config.pluginmanager.getplugin("dsession")
    for gateway in session.nodemanager.group if session and session.nodemanager else ():
        gateway._io.kill()


def survive_lost_machines(config: pytest.Config) -> None:
    """xdist replaces a lost process, and ends the whole run if its machine no longer answers."""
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
                session.sched.pending.clear()  # nobody is left to run these: they stay "not run"

    session._clone_node = replace_if_reachable
