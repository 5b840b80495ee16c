"""Adds errors for what a run should have checked and did not, so that an empty run is never green."""

from collections import Counter

from gpucts.record import CaseResult, Outcome, RunRecord
from gpucts.util.grouping import group

RUN = "run"
"""Takes the place of the subsystem's name in the ids of errors that concern the whole run."""
_SHOWN_REASONS = 5


def run_error(name: str, message: str) -> CaseResult:
    return CaseResult(f"{RUN}.{name}", Outcome.ERROR, message, cause=name)


def feature_name(feature: str) -> str:
    """Returns a feature's name as --require and the run record spell it."""
    return "-".join(feature.lower().replace("_", " ").split())


def _must_reach_coverage_goals(record: RunRecord) -> bool:
    return (record.whole_subsystems or not record.filtered) and not record.shard and record.scale >= 1


def gaps(record: RunRecord) -> list[CaseResult]:
    cases = [case for case in record.cases if case.subsystem != RUN]
    checking = [
        case for case in cases if case.judged and case.outcome not in (Outcome.KNOWN, Outcome.SKIPPED)
    ]
    reproduced = any(case.defect and case.outcome is Outcome.KNOWN for case in cases)
    red = {case.subsystem for case in cases if case.outcome.red}
    given_up = any(case.id.startswith(f"{RUN}.device") for case in record.cases)
    found = [] if record.shard or given_up else _unused_implementations(record.device, cases, red)
    if not (checking or reproduced or red or given_up or found):
        found.append(run_error("judged", f"nothing was checked on {record.device}{_reasons(cases)}"))
    for requirement in record.required:
        name, _, feature = requirement.partition(":")
        own = [case for case in cases if case.subsystem == name]
        met = any(case.subsystem == name and feature in ("", *case.features) for case in checking)
        # A shard may hold none of a subsystem's cases. `gpucts merge` checks the shards together.
        if not met and (not record.shard or any(case.unavailable for case in own)):
            message = f"{requirement} is required, but checked nothing on {record.device}{_reasons(own)}"
            found.append(run_error(f"required.{requirement.replace(':', '.')}", message))
    # A failure ends its case's search early, and an input that did not fit in GPU memory reaches no goal.
    cut_short = red | {case.subsystem for case in cases if case.unavailable or case.lacked_room}
    for name, regimes in record.regimes.items() if _must_reach_coverage_goals(record) else ():
        missed = [regime for regime, count in regimes.items() if not count]
        if missed and name not in cut_short:
            found.append(
                run_error(
                    f"regimes.{name}", f"{name} never reached these coverage goals: {', '.join(missed)}"
                )
            )
    return found


def _unused_implementations(device: str, cases: list[CaseResult], red: set[str]) -> list[CaseResult]:
    """Returns an error for each function of the user's that declined every input."""
    found = []
    for name, own in group((name, case) for case in cases for name in case.implementations).items():
        declined = sum((Counter(case.unrun) for case in own), Counter[str]())
        if declined and own[0].subsystem not in red and not any(case.implementations[name] for case in own):
            reasons = "".join(f"\n  {reason}" for reason, _ in declined.most_common(_SHOWN_REASONS))
            message = f"nothing was checked on {device}, because {name} declined every input{reasons}"
            found.append(run_error(f"declined.{name}", message))
    return found


def _reasons(cases: list[CaseResult]) -> str:
    unchecked = [
        case for case in cases if case.outcome in (Outcome.SKIPPED, Outcome.KNOWN) and not case.defect
    ]
    reasons = dict.fromkeys(f"\n  {case.outcome}: {case.message}" for case in unchecked)
    return "".join(reasons) if cases else ": no case was selected"
