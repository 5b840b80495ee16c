"""Estimates how long a run will still take."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gpucts.session.caseid import CaseId

_OVERHEAD_SECONDS = 0.03
"""Added to each stored duration, since most of those round to zero."""
_SECONDS_BEFORE_A_TURN = 1
"""A case that needs the whole GPU first shares it for this long, to make its context and warm up."""
_WEIGHT_OF_STORED = 0.01
"""The stored durations count as much as this share of the run's own."""
_WEIGHT_OF_RUN = 0.1
"""The run's pace counts as much as this share of a subsystem, whose first cases also start its workers."""


@dataclass
class _Work:
    """Seconds of one subsystem on one device."""

    total: float = 0
    expected: float = 0
    """Of the cases whose pace is known. They really took `spent`."""
    spent: float = 0

    def pace(self, otherwise: float, weight: float) -> float:
        trust = weight * self.total
        return (self.spent + trust * otherwise) / (self.expected + trust)


class TimeLeft:
    """Scales each unfinished case's stored duration by the pace of its subsystem so far.

    The time before the first case, and the cases that skip, say nothing about the pace of the others.
    """

    def __init__(self) -> None:
        self._running: dict[CaseId, float] = {}
        self._took: dict[CaseId, float] = {}
        self._skipped: set[CaseId] = set()
        self._processes = 0

    def start(self, case: CaseId, now: float) -> None:
        self._running[case] = now
        self._processes = max(self._processes, len(self._running))

    def finish(self, case: CaseId, now: float, skipped: bool = False) -> None:
        if case in self._running:
            self._took[case] = now - self._running.pop(case)
            if skipped:
                self._skipped.add(case)

    def seconds(
        self, stored: Mapping[CaseId, float], scale: float, now: float, alone: Collection[CaseId] = ()
    ) -> float | None:
        """Returns None until a case has finished. Another thread may call this.

        The cases in `alone` need their GPU to themselves, so they take turns however many processes run.
        """
        if not self._took or not stored:
            return None
        running = {case: now - began for case, began in self._running.copy().items()}
        took = self._took.copy()
        expected = {case: seconds * scale + _OVERHEAD_SECONDS for case, seconds in stored.items()}
        whole, parts = _Work(), defaultdict[tuple[str, str], _Work](_Work)
        for case, seconds in expected.items():
            spent = took.get(case, running.get(case, 0))
            is_known = case not in alone and (case in took or spent > seconds)  # the others mostly wait
            for work in parts[case.device, case.subsystem], whole:
                work.total += seconds
                if is_known and not (work is whole and case in self._skipped):
                    work.expected += seconds
                    work.spent += spent
        overall = whole.pace(1, _WEIGHT_OF_STORED)
        paces = {part: work.pace(overall, _WEIGHT_OF_RUN) for part, work in parts.items()}
        left, in_turn = [0.0], defaultdict[str, float](float)
        in_line = Counter(case.device for case in running if case in alone)
        for case in expected.keys() - took.keys():
            pace, spent = paces[case.device, case.subsystem], running.get(case, 0)
            if case in alone:
                turn = max(expected[case] - _SECONDS_BEFORE_A_TURN, 0) * pace
                # Of those in line, only one has the GPU. It is half done on average.
                done = 0.5 / in_line[case.device] if case in running else 0
                in_turn[case.device] += turn * (1 - done)
            elif case in running and in_line[case.device]:  # it is waiting for the GPU, and is not overdue
                left.append(expected[case] * pace / 2)
            else:  # an overdue case needs half its time again
                left.append(max(expected[case] * pace - spent, spent / 2))
        return max(sum(left) / self._processes, *left) + max(in_turn.values(), default=0)
