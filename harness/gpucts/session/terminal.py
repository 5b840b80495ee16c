"""The device × subsystem table that ends a run."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpucts.record import RunRecord
from gpucts.reports.coverage import RUN
from gpucts.session import traces
from gpucts.util.text import counted

_ANY_WIDTH = 10_000
_COLUMNS = ("passed", "failed", "known", "fixed", "skipped", "not run")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))
    lines = Console(width=_ANY_WIDTH).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def lines(records: Iterable[RunRecord], with_errors: bool = True) -> list[str]:
    peaks: list[Sequence[str]] = []
    rows: list[Sequence[str]] = [("device", "subsystem", *_COLUMNS, "checked")]
    notes = []
    for record in records:
        for subsystem in sorted({case.subsystem for case in record.cases} - {RUN}):
            cases = [case for case in record.cases if case.subsystem == subsystem]
            counts = Counter(case.state for case in cases)
            judged = sum((Counter(case.judged) for case in cases), Counter[str]())
            amounts = ", ".join(f"{count:,} {unit}" for unit, count in sorted(judged.items())) or "nothing"
            rows.append((record.name, subsystem, *(str(counts[name] or "-") for name in _COLUMNS), amounts))
            place = f"{record.name} {subsystem}"
            stand_ins = [case.stand_in for case in cases if case.stand_in and case.examples]
            notes += [f"{place} ran on a stand-in: {stand_in}" for stand_in in stand_ins]
            notes += [f"{place} was skipped: {case.message}" for case in cases if case.unavailable]
            unrun = sum((Counter(case.unrun) for case in cases), Counter[str]())
            notes += [f"{place} did not run {counted(n, 'input')}: {why}" for why, n in _commonest(unrun)]
        peaks += traces.peaks(record)
        errors = [case for case in record.cases if case.subsystem == RUN and with_errors]
        notes += [f"{record.name} ERROR: {case.message}" for case in errors]
    return [*table(rows), *dict.fromkeys(notes), *(["", *table(peaks)] if peaks else [])]


def _commonest(reasons: Counter[str], limit: int = 20) -> list[tuple[str, int]]:
    ranked = reasons.most_common()
    if len(ranked) <= limit + 1:
        return ranked
    rest = ranked[limit:]
    return [*ranked[:limit], (f"{len(rest):,} other reasons, in the run record", sum(n for _, n in rest))]
