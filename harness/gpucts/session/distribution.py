"""Configures how pytest-xdist spreads the cases over processes."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from gpucts.devices import Device
from gpucts.engine import limits
from gpucts.engine.settings import Settings
from gpucts.errors import BadInput
from gpucts.session import caseid, internals
from gpucts.session.caseid import CaseId
from gpucts.session.scheduling import Dispatcher, useful_processes

_PROCESSES_FOR_A_GPU = 10
"""More only wait for each other, because the driver serves one process at a time."""
_RERUN = "a rerun would hide a flaky defect; gpucts already repeats each failure and reports flaky ones"
_INCOMPATIBLE = {
    "reruns": ("--reruns", _RERUN),
    "force_reruns": ("--force-reruns", _RERUN),
    "retries": ("--retries", _RERUN),
    "forked": ("--forked", "inputs already run in worker processes, which contain a crash or a hang"),
    "flake_finder_enable": ("--flake-finder", "--scale and --seed give more and different inputs"),
}
"""Options of other plugins, under which a case's result would be lost or overwritten."""


def prepare(config: pytest.Config) -> None:
    option = config.option
    for name, (flag, reason) in _INCOMPATIBLE.items():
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
    """Lowers -n, and the workers that each process keeps, to what fits on the GPUs and the host."""
    option, devices = config.option, settings.devices
    by_default = _is_left_to_us(option)
    wanted = _most_useful(devices) if by_default else getattr(option, "numprocesses", None) or 1
    if limits.gpu_fit(devices).cases <= wanted:
        settings = replace(settings, idle_workers=1)
    with_gpu = any(device.library and not device.stand_in for device in devices)
    fit = min(limits.gpu_fit(devices, settings.idle_workers), limits.host_fit(with_gpu))
    cases = min(max(fit.cases, 1), wanted)
    if by_default:
        return replace(settings, most_processes=cases)
    if cases == wanted:
        return settings
    option.numprocesses, option.tx = cases, ["popen"] * cases
    return replace(settings, notes=[f"-n {wanted} is lowered to {cases}: {fit.reason}"])


def _is_left_to_us(option: Namespace) -> bool:
    """A debugger needs the terminal, and --stepwise needs the cases in order."""
    chosen = getattr(option, "numprocesses", 0) is not None or option.tx
    return option.parallel_by_default and not (chosen or option.usepdb or getattr(option, "stepwise", False))


def _most_useful(devices: Sequence[Device]) -> int:
    cores = limits.cores()
    return min(cores, sum(_PROCESSES_FOR_A_GPU if device.library else cores for device in devices))


class ParallelByDefault:
    """Without -n, starts as many processes as the selected cases can keep busy."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        settings = self._settings
        if settings.most_processes == 1 or session.testsfailed:
            return
        cases = [case for item in session.items if (case := caseid.from_node_id(item.nodeid))]
        useful = (
            len(cases) if settings.duration else useful_processes(cases, settings.profile, settings.scale)
        )
        if (count := min(settings.most_processes, useful)) > 1:
            internals.start_processes(session, count)


class GroupScheduler(internals.ChoosingScheduler):
    """Hands out cases by worker group. Tests that are not conformance cases go first."""

    def __init__(self, config: pytest.Config, log: Any, profile: str) -> None:
        super().__init__(config, log)
        self._profile = profile
        self._numbers: dict[CaseId | None, int] = {}
        self._dispatcher = Dispatcher([], profile)

    def choose(self, node: Any) -> int:
        if len(self.pending) != len(self._dispatcher):  # at the start, or after a process was lost
            self._numbers = {caseid.from_node_id(self.collection[number]): number for number in self.pending}
            if None in self._numbers:
                return self._numbers[None]
            self._dispatcher = Dispatcher([*filter(None, self._numbers)], self._profile)
        return self._numbers[self._dispatcher.take(node)]


def keep_temporary_files_in(config: pytest.Config, scratch: Path) -> None:
    """Puts xdist's per-process folders in the run's own, since pytest would keep them for three runs."""
    config.option.basetemp = config.option.basetemp or str(scratch / "pytest")


def stop_without_waiting(config: pytest.Config) -> None:
    """Makes xdist kill its processes at once, where it would give each ten seconds to finish its case."""
    session: Any = config.pluginmanager.getplugin("dsession")
    if session and session.nodemanager:
        session.nodemanager.EXIT_TIMEOUT = 0.01
