"""Compares the results of CUDA, ROCm and the CPU side by side, for the HTML page."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpucts.fleet.nights import states
from gpucts.fleet.overview import OTHER, Result
from gpucts.reports.coverage import RUN
from gpucts.util.grouping import group

Row = dict[str, list[Result]]
"""Results by backend."""


@dataclass(frozen=True)
class Vendors:
    subsystems: dict[str, Row]
    disagreements: dict[str, Row]
    """The cases on which the backends that ran them differ."""
    behaviour: dict[str, dict[str, Counter[str]]]
    """By question and backend: how many devices gave each answer."""


def side_by_side(results: Sequence[Result]) -> Vendors:
    ours = [r for r in results if r.device.backend != OTHER and r.case.subsystem != RUN]
    answers = group(
        (f"{r.case.subsystem}: {question}", (r.device.backend, r.device.name, answer))
        for r in ours
        for question, answer in r.case.behaviour.items()
    )
    behaviour = {}
    for question, given in sorted(answers.items()):
        backends = group((backend, answer) for backend, _, answer in dict.fromkeys(given))
        behaviour[question] = {backend: Counter(found) for backend, found in backends.items()}
    cases = _rows(ours, lambda result: result.case.id)
    return Vendors(
        _rows(ours, lambda result: result.case.subsystem),
        {case: row for case, row in cases.items() if _differs(row)},
        behaviour,
    )


def _rows(results: Sequence[Result], key: Callable[[Result], str]) -> dict[str, Row]:
    rows = group((key(result), result) for result in results)
    return {name: group((r.device.backend, r) for r in rows[name]) for name in sorted(rows)}


def _differs(row: Row) -> bool:
    seen = {backend: frozenset(states(r.case for r in results)) for backend, results in row.items()}
    # The CPU has no driver, so its skips do not count as a difference.
    compared = {found for backend, found in seen.items() if backend != "CPU" or found != {"skipped"}}
    return len(compared) > 1
