"""Green must never mean that nothing ran: the errors that a record earns by what it lacks."""

from gpucts.reports.record import CaseResult, Outcome, RunRecord

RUN = "run"
"""Stands in a subsystem's place in the ids of results that concern the whole run."""


def run_error(name: str, message: str) -> CaseResult:
    return CaseResult(f"{RUN}.{name}", Outcome.ERROR, message, cause=name)


def feature_name(feature: str) -> str:
    """As it is typed and recorded."""
    return "-".join(feature.lower().replace("_", " ").split())


def checks_regimes(record: RunRecord) -> bool:
    return (record.whole_subsystems or not record.filtered) and not record.shard and record.scale >= 1


def gaps(record: RunRecord) -> list[CaseResult]:
    cases = [case for case in record.cases if case.subsystem != RUN]
    judging = [case for case in cases if case.judged and case.outcome not in (Outcome.KNOWN, Outcome.SKIPPED)]
    witnessed = any(case.defect and case.outcome is Outcome.KNOWN for case in cases)
    red = {case.subsystem for case in cases if case.outcome.red}
    given_up = any(case.id.startswith(f"{RUN}.device") for case in record.cases)
    found = []
    if not (judging or witnessed or red or given_up):
        found.append(run_error("judged", f"nothing was judged on {record.device}{_reasons(cases)}"))
    for requirement in record.required:
        name, _, feature = requirement.partition(":")
        own = [case for case in cases if case.subsystem == name]
        met = any(case.subsystem == name and feature in ("", *case.features) for case in judging)
        # A slice may hold none of a subsystem's working cases; merging the slices asks again.
        if not met and (not record.shard or any(case.unavailable for case in own)):
            message = f"{requirement} is required, but judged nothing on {record.device}{_reasons(own)}"
            found.append(run_error(f"required.{requirement.replace(':', '.')}", message))
    # A failure ends its case's search early, and a call that the host had no room for reaches nothing.
    cut_short = red | {case.subsystem for case in cases if case.unavailable or case.lacked_room}
    for name, regimes in record.regimes.items() if checks_regimes(record) else ():
        missed = [regime for regime, count in regimes.items() if not count]
        if missed and name not in cut_short:
            found.append(run_error(f"regimes.{name}", f"{name} never reached: {', '.join(missed)}"))
    return found


def _reasons(cases: list[CaseResult]) -> str:
    unjudged = [
        case for case in cases if case.outcome in (Outcome.SKIPPED, Outcome.KNOWN) and not case.defect
    ]
    reasons = dict.fromkeys(f"\n  {case.outcome}: {case.message}" for case in unjudged)
    return "".join(reasons) if cases else ": no case was selected"
