"""Looks for a failing call, shrinks it, and finds out how reliably it fails."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.stateful import run_state_machine_as_test
from hypothesis.strategies import SearchStrategy

from gpucts.engine import declines
from gpucts.engine.health import NotEnoughMemory, Unusable
from gpucts.engine.results import Failure
from gpucts.engine.search_pass import SearchPass
from gpucts.engine.tester import Tester, Wait
from gpucts.host import Call, Unsupported
from gpucts.search import Planner, Source
from gpucts.subsystem import Property
from gpucts.tally import Tally

_HYPOTHESIS_SHARE = 0.3
"""The share of --shrink-timeout in which Hypothesis shrinks its draws. `Property.simpler` gets the rest."""
_DRAWS = 3
_HYPOTHESIS_TRIES = 100
_MIN_EXAMPLES_IN_A_PASS = 3
"""More than one, because Hypothesis begins every search with the same simplest example."""
_MAX_UNSUPPORTED = 30
"""A case is skipped if this many calls are unsupported before any has run. Each may cost a new worker."""
_RETRIES_IF_STEADY = 2
_KEPT_SEVERITY = 1 / 16
_RETRIES_IF_FLAKY = 20
_SLOW_RETRY_SECONDS = 1
"""A failure that is not shrunk is repeated only once if that takes this long, and it fails again."""


@dataclass(frozen=True)
class Finding:
    failure: Failure
    hits: int
    tries: int
    """How often this call was run, including the run that found it. `hits` of these failed the same way."""
    others: int = 0
    """How many of the runs failed in another way."""
    left_mode: bool = False
    """Whether it was found in a mode, such as torch.compile, and shrunk to a plain eager call."""

    @property
    def flaky(self) -> bool:
        return self.hits < self.tries


class _Failed(Exception):
    """Tells Hypothesis that an example fails."""


class _Stop(BaseException):
    """Stops Hypothesis at once. It has no time limit for shrinking, and would try to shrink a skip."""


class Search:
    def __init__(
        self,
        tester: Tester,
        checked: Property,
        tally: Tally,
        shrink_seconds: float,
        this_pass: SearchPass | None = None,
        report: Callable[[Failure | None], None] = lambda failure: None,
        watch: Callable[[Call], AbstractContextManager[object]] = nullcontext,
        should_shrink: Callable[[Failure], bool] = lambda failure: True,
    ) -> None:
        """Up to the first failure, each call runs inside `watch`, and `report` is called after it.

        The search stops at that failure unless `should_shrink` accepts it.
        """
        self._watch, self._should_shrink = watch, should_shrink
        self._shrinks_draws = False
        self._tester, self._property, self._tally = tester, checked, tally
        self._shrink_seconds, self._pass, self._report = shrink_seconds, this_pass or SearchPass(), report
        self._generated, self._stop_at = 0, math.inf
        self._first: Failure | None = None
        self._smallest: Failure | None = None
        self._found_at = 0.0
        self._shrink_tries = 0
        self._declined = self._tolerated_declines = self._wanted = 0
        self._was_declined = False

    def try_each(self, calls: Iterable[Call]) -> None:
        for call in calls:
            for each in self._until_accepted(call):
                if self._out_of_time or self._fails(each):
                    return

    def _until_accepted(self, call: Call) -> Iterator[Call]:
        """Yields the call and then its substitutes, for as long as the user's function declines them."""
        self._was_declined = False
        yield call
        if self._was_declined and declines.may_substitute(self._tally):
            for other in self._property.substitutes(call):
                self._was_declined = False
                yield other
                if not self._was_declined:
                    return

    @property
    def _out_of_time(self) -> bool:
        """Never true in the first pass, which is always finished unless the deadline stops the run."""
        pass_is_over = self._generated >= _MIN_EXAMPLES_IN_A_PASS and time.monotonic() > self._stop_at
        return bool(self._pass.number) and not self._first and (pass_is_over or self._pass.left < 0)

    def generate(self, source: Source, examples: int, steps: int, seed: int, declined: int = 0) -> None:
        """Tries generated calls. A few extra draws replace those that are avoided for a known defect.

        `declined` raises the limit on the inputs that a user's function may decline.
        """
        self._tolerated_declines = declined
        self._stop_at = time.monotonic() + self._pass.length
        self._declined, wanted = 0, examples
        for draw in range(_DRAWS):
            if self._first or not examples:
                break
            steered = self._tally.steered.total()
            self._draw(source, examples, steps, seed + (draw << 128))
            examples = self._tally.steered.total() - steered
        if self._declined and not self._first:  # draw until the user's function has accepted its share
            self._wanted = wanted
            self._draw(source, sys.maxsize, steps, seed + (_DRAWS << 128))

    @property
    def _has_replaced_declined(self) -> bool:
        if self._first or not self._wanted:
            return False
        gave_up = self._declined >= declines.limit(self._wanted, self._tally, self._tolerated_declines)
        return gave_up or self._generated - self._declined >= self._wanted

    def _draw(self, source: Source, examples: int, steps: int, seed: int) -> None:
        # Every setting is explicit: with CI set, Hypothesis's own profile would repeat the same examples.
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
        except _Stop as stop:
            if stop.__cause__:
                raise stop.__cause__ from None
        except Exception:
            if not self._first:
                raise

    def as_found(self, repeat_hang: bool) -> Finding:
        """Confirms the first failure without shrinking it."""
        assert self._first
        if self._first.kind == "hang" and not repeat_hang:
            return Finding(self._first, 1, 1)
        return self._confirm(self._first, Wait.USUAL)

    def conclude(self) -> Finding | None:
        """Shrinks and confirms the first failure, if there is one."""
        if not self._first:
            return None
        if not self._shrinks_draws:
            self._found_at = time.monotonic()
        plain = self._without_slow_mode(self._first)
        left_mode = plain is not None and not self._has_used(1) and self._fails(plain)
        self._shrink_concretely()
        assert self._smallest
        finding = replace(self._confirm(self._smallest, Wait.WHOLE), left_mode=left_mode)
        if finding.flaky and self._smallest is not self._first:
            # The smaller call may have failed only because of what ran before it, or of the shorter timeout.
            original = self._confirm(self._first, Wait.WHOLE)
            if original.hits / original.tries > finding.hits / finding.tries or finding.hits == 1:
                return original
        return finding

    def _without_slow_mode(self, failure: Failure) -> Call | None:
        """Returns the plain eager call of a crash or hang in a mode, whose workers are slow to replace."""
        return self._property.in_eager(failure.call) if failure.loses_worker else None

    def _submitting(self, planner: type[Planner]) -> type[Planner]:
        def teardown(machine: Planner) -> None:
            if sys.exc_info()[1] is None:  # otherwise Hypothesis has abandoned the example
                self._example(machine.call())

        return type(planner.__name__, (planner,), {"teardown": teardown})

    def _example(self, call: Call) -> None:
        if self._first and (self._shrink_tries >= _HYPOTHESIS_TRIES or self._has_used(_HYPOTHESIS_SHARE)):
            raise _Stop
        if self._out_of_time or self._has_replaced_declined:
            raise _Stop
        self._generated += 1
        try:
            fails = self._fails(call)
        except (Unsupported, Unusable) as reason:
            raise _Stop from reason
        if fails:
            raise _Failed if self._shrinks_draws else _Stop

    def _fails(self, call: Call) -> bool:
        if self._first is None:
            try:
                with self._watch(call):
                    result = self._tester.attempt(self._property, call)
            except declines.Declined as reason:
                self._tally.declined[str(reason)] += 1
                self._declined += 1
                self._was_declined = True
                return False
            except Unsupported as reason:
                self._tally.unrun[str(reason)] += 1
                self._tally.lacked_room |= isinstance(reason, NotEnoughMemory)
                if not self._tally.examples and self._tally.unrun.total() >= _MAX_UNSUPPORTED:
                    raise
                return False
            self._tally.add(result.tally)
            if (
                self._declined and not result.tally.results
            ):  # such as an empty input, which any function takes
                self._declined += 1
            self._first = self._smallest = result.failure
            self._found_at = time.monotonic()
            if result.failure:  # a third each for shrinking, confirming and the script
                self._shrink_seconds = min(self._shrink_seconds, self._pass.left / 3)
                self._shrinks_draws = (
                    self._should_shrink(result.failure)
                    and self._property.shrink_draws
                    and self._without_slow_mode(result.failure) is None
                )
            self._report(result.failure)
            return result.failure is not None
        self._shrink_tries += 1
        failure = self._retry(call, Wait.BRIEF if self._first.kind == "hang" else Wait.USUAL)
        assert self._smallest
        if failure is None or not failure.same_as(self._first):
            return False
        if not failure.mismatches[0].known <= self._smallest.mismatches[0].known:
            return False  # a known defect covers this input, so a healthy torch would fail it too
        least = _KEPT_SEVERITY * self._first.mismatches[0].severity
        if self._property.keeps_severity and failure.mismatches[0].severity < least:
            return False
        self._smallest = failure
        return True

    def _retry(self, call: Call, wait: Wait) -> Failure | None:
        try:
            return self._tester.repeat(self._property, call, wait).failure
        except (Unsupported, Unusable):  # the failure that was found still stands
            return None

    def _has_used(self, share: float) -> bool:
        return time.monotonic() - self._found_at >= share * self._shrink_seconds

    def _shrink_concretely(self) -> None:
        while self._smallest:
            for call in self._property.simpler(self._smallest.call, self._smallest.mismatches[0]):
                if self._has_used(1):
                    return
                if self._fails(call):
                    break
            else:
                return

    def _confirm(self, failure: Failure, wait: Wait) -> Finding:
        """Runs the call again, starting from a new worker as a replay would."""
        self._tester.retire_worker(self._property, failure.call)
        hits, tries, others = 1, 1, 0
        started = time.monotonic()
        while tries <= (_RETRIES_IF_STEADY if hits == tries else _RETRIES_IF_FLAKY):
            try:
                again = self._tester.repeat(self._property, failure.call, wait).failure
            except (Unsupported, Unusable):
                break
            tries += 1
            if again and again.same_as(failure):
                hits, failure = hits + 1, again
            elif again:
                others += 1
            spent = time.monotonic() - started
            is_slow = failure.kind == "hang" or (wait is Wait.USUAL and spent > _SLOW_RETRY_SECONDS)
            if (is_slow and hits == tries) or spent > self._shrink_seconds:
                break
        return Finding(failure, hits, tries, others)
