"""A checker reads the history after each step, and yields the problems that it finds in that step.

One that remembers something from step to step is a class, so each program gets a new one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpucts_reference.allocator.checkers import (
    accounts,
    blocks,
    memory,
    oom_message,
    pinned,
    process,
    statistics,
)
from gpucts_reference.allocator.checkers.goals import Goals
from gpucts_reference.allocator.history import History, Moment
from gpucts_reference.problems import Findings, Problem

Checker = Callable[[History], Iterator[Problem]]


def all_checkers() -> list[Checker]:
    """In the order in which their problems are reported: causes before their consequences."""
    return [
        process.outcome,
        accounts.trace,
        accounts.snapshot,
        statistics.current_values,
        statistics.peaks_and_totals,
        accounts.driver,
        accounts.Holdings(),
        process.settings,
        blocks.placement,
        blocks.ownership,
        blocks.contents,
        statistics.PinnedStatistics(),
        pinned.PinnedMemoryIsReused(),
        blocks.QueuedWorkIsSafe(),
        memory.growth,
        memory.FreesAreCollected(),
        memory.out_of_memory,
        memory.release,
        oom_message.figures_and_advice,
    ]


def checkers_without_the_trace() -> list[Checker]:
    """For programs that restore checkpoints, since nothing specifies how that is traced or counted."""
    return [
        process.outcome,
        accounts.snapshot_alone,
        process.settings,
        blocks.placement,
        statistics.totals,
        memory.nothing_left,
    ]


def run_checkers(history: History, moments: Iterable[Moment], checkers: Sequence[Checker]) -> Findings:
    """`moments` begins with the program's start. It must take each step on the model only when asked."""
    findings, goals = Findings(), Goals()
    for number, now in enumerate(moments):
        history.advance(now)
        if problems := [(number, problem) for checker in checkers for problem in checker(history)]:
            findings.problems += problems
            findings.facts[number] = history.facts()
        findings.goals_reached.update(goals(history))
        findings.steps_checked += bool(number and not now.skipped and not now.effects.ends_program)
    findings.unreliable = history.had_invalid_capture and bool(findings.problems)
    return findings
