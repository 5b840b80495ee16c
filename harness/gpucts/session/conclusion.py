"""How `gpucts run` ends: the failures by cause, and one last line."""

import shlex
import textwrap
from collections.abc import Sequence

from gpucts.fleet.causes import by_cause
from gpucts.fleet.grouping import group
from gpucts.reports import reportdir
from gpucts.reports.plaintext import counted
from gpucts.reports.record import CaseResult, Outcome, RunRecord
from gpucts.session.coverage import RUN
from gpucts.session.settings import Settings

_NAMED_CASES = 8

Failures = dict[str, list[tuple[RunRecord, CaseResult]]]


def failures(records: Sequence[RunRecord]) -> Failures:
    return by_cause(((record, case), case) for record in records for case in record.cases)


def describe(cause: str, alike: Sequence[tuple[RunRecord, CaseResult]]) -> tuple[str, str]:
    """A heading, and one example in full."""
    names = [f"{case.id} on {record.name}" for record, case in alike]
    more = f", and {len(names) - _NAMED_CASES:,} more" * (len(names) > _NAMED_CASES)
    example = next((case for _, case in alike if case.reproducer), alike[0][1])
    text = f"{', '.join(names[:_NAMED_CASES])}{more}\n{example.message}"
    return f"{cause} ({counted(len(alike), 'case')})", textwrap.indent(text, "  ")


def last_line(records: Sequence[RunRecord], found: Failures, settings: Settings, status: int) -> str:
    cases = [case for record in records for case in record.cases]
    red = [case for alike in found.values() for _, case in alike]
    unrun = sum(case.outcome is Outcome.NOT_RUN for case in red)
    causes = sum(alike[0][1].outcome is not Outcome.NOT_RUN for alike in found.values())
    verdict = [f"{counted(len(red) - unrun, 'failure')} from {counted(causes, 'cause')}"] * bool(causes)
    verdict += [f"{counted(unrun, 'case')} not run"] * bool(unrun)
    verdict += [f"exit status {status}"] * bool(status and not red)
    known = sum(case.outcome is Outcome.KNOWN and bool(case.defect) for case in cases)
    verdict += [
        f"{sum(case.outcome is Outcome.PASSED for case in cases):,} passed",
        counted(known, "known defect"),
    ]
    gaps = "; ".join(_not_covered(records)) or "nothing"
    colour = "RED" if status or red else "GREEN"
    return f"{colour}: {', '.join(verdict)}. Not covered: {gaps}. Next: {_next(red, settings)}"


def _not_covered(records: Sequence[RunRecord]) -> list[str]:
    cases = [(record.name, case) for record in records for case in record.cases if case.subsystem != RUN]
    absent = group((name, case.subsystem) for name, case in cases if case.unavailable)
    simulated = dict.fromkeys(case.subsystem for _, case in cases if case.stand_in and case.examples)
    skipped = sum(case.outcome is Outcome.SKIPPED and not case.unavailable for _, case in cases)
    unrun = sum(sum(case.unrun.values()) for _, case in cases if case.outcome is not Outcome.SKIPPED)
    return [
        *(f"{', '.join(dict.fromkeys(subsystems))} on {name}" for name, subsystems in absent.items()),
        *[f"{', '.join(simulated)} on hardware (a stand-in ran)"] * bool(simulated),
        *[f"{counted(skipped, 'skipped case')}"] * bool(skipped),
        *[f"{counted(unrun, 'call')} left out"] * bool(unrun),
        *["what was not selected"] * any(record.filtered for record in records),
        *["the other shards"] * any(record.shard and record.shard[1] > 1 for record in records),
    ]


def _next(red: Sequence[CaseResult], settings: Settings) -> str:
    folder, previous = settings.report_dir, settings.report_dir / reportdir.PREVIOUS
    if saved := next((case.reproducer for case in red if case.reproducer), None):
        words = ["replay", str(folder / saved), *settings.replay_options]
    elif any(case.subsystem == RUN and case.cause not in ("deadline", "finished") for case in red):
        words = [
            "doctor",
            *(option for option in settings.replay_options if not option.startswith("--known")),
        ]
    elif any(previous.glob("run-*.json")):
        words = ["compare", str(previous), str(folder)]
    else:
        words = ["html", str(folder), "-o", "report.html"]
    return shlex.join(["gpucts", *words])
