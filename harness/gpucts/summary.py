"""The device × subsystem table that ends a run."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpucts.coverage import RUN
from gpucts.record import CaseResult, Outcome, RunRecord

_COLUMNS = ("passed", "failed", "known", "fixed", "skipped", "not run")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]


def column(case: CaseResult) -> str:
    return "not run" if case.outcome is Outcome.NOT_RUN else "failed" if case.outcome.red else case.outcome


def lines(records: Iterable[RunRecord]) -> list[str]:
    rows: list[Sequence[str]] = [("device", "subsystem", *_COLUMNS, "judged")]
    notes = []
    for record in records:
        for subsystem in sorted({case.subsystem for case in record.cases} - {RUN}):
            cases = [case for case in record.cases if case.subsystem == subsystem]
            counts = Counter(map(column, cases))
            judged = sum((Counter(case.judged) for case in cases), Counter[str]())
            amounts = ", ".join(f"{count:,} {unit}" for unit, count in sorted(judged.items())) or "nothing"
            rows.append((record.name, subsystem, *(str(counts[name] or "-") for name in _COLUMNS), amounts))
            place = f"{record.name} {subsystem}"
            notes += [
                f"{place} ran on a stand-in: {case.stand_in}"
                for case in cases
                if case.stand_in and case.examples
            ]
            notes += [f"{place} was skipped: {case.message}" for case in cases if case.unavailable]
        notes += [f"{record.name} ERROR: {case.message}" for case in record.cases if case.subsystem == RUN]
    return [*table(rows), *dict.fromkeys(notes)]
