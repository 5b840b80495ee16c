"""The end of the output of `gpucts run`: the failures grouped by cause, and a one-line summary."""

import shlex
import textwrap
from collections.abc import Sequence

from gpucts.engine.settings import Settings
from gpucts.known import advice, recorded
from gpucts.record import CaseResult, Outcome, RunRecord
from gpucts.reports import reportdir
from gpucts.reports.causes import by_cause
from gpucts.reports.coverage import RUN
from gpucts.util.grouping import group
from gpucts.util.text import counted

_NAMED_CASES = 8

Failures = dict[str, list[tuple[RunRecord, CaseResult]]]


def failures(records: Sequence[RunRecord]) -> Failures:
    return by_cause(((record, case), case) for record in records for case in record.cases)


def describe(cause: str, alike: Sequence[tuple[RunRecord, CaseResult]]) -> tuple[str, str]:
    """Returns a heading for a cause, and a text that lists its cases and shows one in full."""
    names = [f"{case.id} on {record.name}" for record, case in alike]
    more = f", and {len(names) - _NAMED_CASES:,} more" if len(names) > _NAMED_CASES else ""
    example = next((case for _, case in alike if case.reproducer), alike[0][1])
    text = f"{', '.join(names[:_NAMED_CASES])}{more}\n{example.message}"
    return f"{cause} ({counted(len(alike), 'case')})", textwrap.indent(text, "  ")


def known_defects(records: Sequence[RunRecord], settings: Settings) -> str:
    """Returns the line that counts the known defects which reproduced by impact, if there are any."""
    if not (reproduced := recorded.reproduced(records)):
        return ""
    command = shlex.join(["gpucts", "known", str(settings.report_dir)])
    return f"Known defects: {advice.counts_in_words(reproduced)}. For advice: {command}"


def last_line(records: Sequence[RunRecord], found: Failures, settings: Settings, status: int) -> str:
    cases = [case for record in records for case in record.cases]
    red = [case for alike in found.values() for _, case in alike]
    unrun = sum(case.outcome is Outcome.NOT_RUN for case in red)
    causes = sum(alike[0][1].outcome is not Outcome.NOT_RUN for alike in found.values())
    verdict = []
    if causes:
        verdict.append(f"{counted(len(red) - unrun, 'failure')} from {counted(causes, 'cause')}")
    if unrun:
        verdict.append(f"{counted(unrun, 'case')} not run")
    if status and not red:
        verdict.append(f"exit status {status}")
    verdict += [
        f"{sum(case.outcome is Outcome.PASSED for case in cases):,} passed",
        counted(len(recorded.reproduced(records)), "known defect"),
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
    gaps = [f"{', '.join(dict.fromkeys(subsystems))} on {name}" for name, subsystems in absent.items()]
    if simulated:
        gaps.append(f"{', '.join(simulated)} on hardware (a stand-in ran)")
    if skipped:
        gaps.append(counted(skipped, "skipped case"))
    if unrun:
        gaps.append(f"{counted(unrun, 'input')} that could not run")
    if any(record.filtered for record in records):
        gaps.append("what was not selected")
    if any(record.shard and record.shard[1] > 1 for record in records):
        gaps.append("the other shards")
    return gaps


def _next(red: Sequence[CaseResult], settings: Settings) -> str:
    """Returns the command that is most useful to run next."""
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
