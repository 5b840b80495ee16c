"""Detects hangs near the end of --duration, when the run may end before a call's timeout does."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from gpucts.engine import clock
from gpucts.engine.search_pass import SearchPass
from gpucts.engine.tester import Tester
from gpucts.reports.delivery import Delivery, Notice

_TICK_SECONDS = 0.25
_SHARE_OF_TIMEOUT = 1 / 6
_TIMES_THE_SLOWEST = 4


@contextmanager
def watching(
    tester: Tester,
    this_pass: SearchPass,
    duration: float,
    as_hang: Callable[[float], Delivery],
    send: Callable[[Notice], None],
) -> Iterator[None]:
    """Wraps one call, and tells the reports when it is still running and when it becomes overdue.

    A call is overdue once it has taken both a sixth of its timeout (or of the duration, if that is less) and
    four times as long as the case's slowest call. It counts as a hang only if the run ends before it returns.
    """
    notice = Notice()

    def look(*_: object) -> None:
        nonlocal notice
        waited, patience = tester.workers.unanswered()
        waited = min(waited, clock.awake() - began)
        least = _SHARE_OF_TIMEOUT * min(tester.call_timeout, duration) * patience
        limit = max(least, _TIMES_THE_SLOWEST * this_pass.slowest_call)
        if not notice.in_flight or (waited > limit) != bool(notice.hang):
            notice = Notice(in_flight=True, hang=as_hang(limit) if waited > limit else None)
            send(notice)
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS)

    began, waited_before = clock.awake(), tester.health.waited
    try:
        # If the first pass is cut off, the error run.deadline reports that.
        with _alarm(look, _TICK_SECONDS) if this_pass.number else nullcontext():
            yield
    finally:
        if notice.in_flight and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            send(Notice())
    this_pass.slowest_call = max(
        this_pass.slowest_call, clock.awake() - began - (tester.health.waited - waited_before)
    )


@contextmanager
def _alarm(handler: Callable[..., None], seconds: float) -> Iterator[None]:
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # first, or the handler could set the timer again
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
