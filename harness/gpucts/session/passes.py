"""Implements --duration: after every case has run once, cases get further passes until the time is up."""

import time
from collections.abc import Generator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import pytest

from gpucts.session import internals
from gpucts.session.execution import Execution
from gpucts.tally import Tally
from gpucts.util.files import locked

_PASSES_AHEAD = 4
_SHORTEST_PASS, _LONGEST_PASS = 0.05, 15.0
_MOST_WEIGHT = 8
_POLL_SECONDS = 0.05


@dataclass
class Share:
    """A case's share of the time. It doubles after a pass that found something new, and halves otherwise."""

    weight: float = 2
    used: float = 0
    regimes: set[str] = field(default_factory=set)
    worst: float = 0

    def note(self, tally: Tally, seconds: float) -> None:
        worst = tally.worst.share if tally.worst else 0
        news = worst > self.worst or tally.regimes.keys() - self.regimes
        self.used += seconds / self.weight
        self.weight = min(2 * self.weight, _MOST_WEIGHT) if news else max(self.weight / 2, 1)
        self.regimes, self.worst = self.regimes | tally.regimes.keys(), worst


class Passes:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._first_passes = execution.scratch / "first-passes.lock"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        is_controller = session.config.pluginmanager.has_plugin("dsession")
        with nullcontext() if is_controller else locked(self._first_passes, shared=True):
            result = yield
        if passes := self._execution.passes:
            self._await_first_passes()
        shares = {item: Share() for item in passes}
        for item, share in shares.items():
            share.note(passes[item].tally, 0)
        while passes and not (session.shouldfail or session.shouldstop):
            item = min(passes, key=lambda item: (passes[item].number > 0, shares[item].used))
            if (this_pass := passes[item]).left <= 0:
                break
            this_pass.number += 1
            this_pass.length = min(
                max(this_pass.left / len(passes) / _PASSES_AHEAD, _SHORTEST_PASS), _LONGEST_PASS
            )
            this_pass.tally.regimes.clear()  # the reports add these up themselves
            this_pass.tally.maps.clear()
            began = time.monotonic()
            for report in internals.run_unreported(item):
                self._execution.send_later_pass(item, report)
            shares[item].note(this_pass.tally, seconds := time.monotonic() - began)
            this_pass.seconds += seconds
        return result

    def _await_first_passes(self) -> None:
        """Waits for the other local processes' first passes, whose exclusive calls we would hold up."""
        while time.monotonic() < self._execution.end:
            with suppress(BlockingIOError), locked(self._first_passes, wait=False):
                return
            time.sleep(_POLL_SECONDS)
