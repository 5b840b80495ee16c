"""Groups failures by their likely cause, across cases and devices."""

import re
from collections.abc import Iterable

from gpucts.record import CaseResult
from gpucts.reports.coverage import RUN
from gpucts.util.grouping import Item, group, largest_first

_PYTEST_ERROR = re.compile(r"^[ \t]*E +(\S.*)", re.MULTILINE)
_NUMBER = re.compile(r"\b(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b", re.IGNORECASE)


def cause_of(case: CaseResult) -> str:
    if case.defect:
        return f"{case.subsystem}: known defect {case.defect}"
    # A broken driver raises the same error in every subsystem.
    if case.error:
        return _without_numbers(case.error)
    if case.subsystem == RUN:
        return _without_numbers(case.message.partition("\n")[0]) or case.id
    if case.cause:
        return f"{case.subsystem}: {case.cause}" if case.input else case.cause
    match = _PYTEST_ERROR.search(case.message)
    return (
        _without_numbers(match[1] if match else case.message.partition("\n")[0]) or f"{case.id}: no message"
    )


def by_cause(results: Iterable[tuple[Item, CaseResult]]) -> dict[str, list[Item]]:
    """Groups the red results, largest group first. Those with no reproducer, often side effects, go last.

    In a group the worst of the shrunk results comes first, to serve as its example.
    """
    results = sorted(results, key=lambda pair: (bool(pair[1].shrunk_in), -pair[1].severity))
    groups = largest_first(
        group((cause_of(case), (item, case)) for item, case in results if case.outcome.red)
    )
    ordered = sorted(groups.items(), key=lambda pair: not pair[1][0][1].reproducer)
    return {cause: [item for item, _ in alike] for cause, alike in ordered}


def _without_numbers(line: str) -> str:
    """Replaces sizes, addresses and process ids, which vary within one cause."""
    return _NUMBER.sub("N", line[:200]).strip()
