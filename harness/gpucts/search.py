"""Looks for a failing call, makes it small, and finds out how reliably it fails."""

import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test
from hypothesis.strategies import SearchStrategy

from gpucts.host import Call, Unsupported
from gpucts.subsystem import Property
from gpucts.tally import Tally
from gpucts.trials import Failure, Tester

_RECIPE_SHARE = 0.3
"""Of the time for shrinking, Hypothesis gets this much for the recipe; the rest goes to the concrete call."""
_RECIPE_TRIALS = 100
_HANG_SECONDS_WHILE_SHRINKING = 2
_RETRIES_IF_STEADY = 2
_RETRIES_IF_FLAKY = 20


class Planner(RuleBasedStateMachine):
    """A state machine whose rules step a pure model and write down a call, which then runs as a whole."""

    def call(self) -> Call:
        raise NotImplementedError


Source = SearchStrategy[Call] | type[Planner]


@dataclass(frozen=True)
class Finding:
    failure: Failure
    hits: int
    tries: int
    """Runs of this very call, the one that found it included."""

    @property
    def flaky(self) -> bool:
        return self.hits < self.tries


class _Failed(Exception):
    """Tells Hypothesis that an example fails."""


class _StopShrinking(BaseException):
    """Passes through Hypothesis, which has no time limit of this kind."""


class Search:
    def __init__(self, tester: Tester, checked: Property, tally: Tally, shrink_seconds: float) -> None:
        self._tester, self._property, self._tally = tester, checked, tally
        self._shrink_seconds = shrink_seconds
        self._first: Failure | None = None
        self._smallest: Failure | None = None
        self._found_at = 0.0
        self._shrink_trials = 0

    def try_each(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if self._fails(call):
                return

    def generate(self, source: Source, examples: int, steps: int, seed: int) -> None:
        if self._first:
            return
        # Nothing is inherited: with CI set, Hypothesis's own profile would repeat the same examples.
        settings = hypothesis.settings(
            max_examples=examples,
            stateful_step_count=steps,
            phases=(Phase.generate, Phase.shrink),
            derandomize=False,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        try:
            if isinstance(source, SearchStrategy):
                hypothesis.seed(seed)(settings(hypothesis.given(source)(lambda call: self._example(call))))()
            else:
                run_state_machine_as_test(hypothesis.seed(seed)(self._submitting(source)), settings=settings)
        except (Exception, _StopShrinking):
            if not self._first:
                raise

    def conclude(self) -> Finding | None:
        if not self._first:
            return None
        self._shrink_concretely()
        assert self._smallest
        finding = self._confirm(self._smallest)
        if finding.flaky and self._smallest is not self._first:
            # The smaller call may have failed only because of what ran before it, or of the shorter timeout.
            original = self._confirm(self._first)
            if original.hits / original.tries > finding.hits / finding.tries or finding.hits == 1:
                return original
        return finding

    def _submitting(self, planner: type[Planner]) -> type[Planner]:
        def teardown(machine: Planner) -> None:
            if sys.exception() is None:  # otherwise Hypothesis has abandoned the example
                self._example(machine.call())

        return type(planner.__name__, (planner,), {"teardown": teardown})

    def _example(self, call: Call) -> None:
        if self._first and (self._shrink_trials >= _RECIPE_TRIALS or self._spent(_RECIPE_SHARE)):
            raise _StopShrinking
        if self._fails(call):
            raise _Failed

    def _fails(self, call: Call) -> bool:
        if self._first is None:
            trial = self._tester.attempt(self._property, call)
            self._tally.add(trial.tally)
            self._first = self._smallest = trial.failure
            self._found_at = time.monotonic()
            return trial.failure is not None
        self._shrink_trials += 1
        hang = self._first.kind == "hang"
        failure = self._retry(
            call, min(self._tester.call_timeout, _HANG_SECONDS_WHILE_SHRINKING) if hang else None
        )
        if failure is None or failure.signature != self._first.signature:
            return False
        self._smallest = failure
        return True

    def _retry(self, call: Call, seconds: float | None = None) -> Failure | None:
        try:
            return self._tester.attempt(self._property, call, seconds).failure
        except Unsupported:
            return None

    def _spent(self, share: float) -> bool:
        return time.monotonic() - self._found_at >= share * self._shrink_seconds

    def _shrink_concretely(self) -> None:
        while self._smallest:
            for call in self._property.simpler(self._smallest.call, self._smallest.mismatches[0]):
                if self._spent(1):
                    return
                if self._fails(call):
                    break
            else:
                return

    def _confirm(self, failure: Failure) -> Finding:
        """Runs the call again, starting from a new worker as a replay would."""
        self._tester.workers.retire(self._property.run)
        hits = tries = 1
        started = time.monotonic()
        while tries <= (_RETRIES_IF_STEADY if hits == tries else _RETRIES_IF_FLAKY):
            again = self._retry(failure.call)
            tries += 1
            if again:
                hits += 1
                failure = again
            if failure.kind == "hang" and hits == tries:
                break
            if time.monotonic() - started > self._shrink_seconds:
                break
        return Finding(failure, hits, tries)
