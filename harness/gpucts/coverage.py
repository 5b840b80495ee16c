"""Green must never mean that nothing ran: the errors that a record earns by what it lacks."""

from gpucts.record import CaseResult, Outcome, RunRecord

RUN = "run"
"""Stands in a subsystem's place in the ids of results that concern the whole run."""


def run_error(name: str, message: str) -> CaseResult:
    return CaseResult(f"{RUN}.{name}", Outcome.ERROR, message, cause=name)


def gaps(record: RunRecord) -> list[CaseResult]:
    cases = [case for case in record.cases if case.subsystem != RUN]
    judging = {case.subsystem for case in cases if case.judged}
    red = {case.subsystem for case in cases if case.outcome.red}
    found = []
    if not judging and not red:
        found.append(run_error("judged", f"nothing was judged on {record.device}{_reasons(cases)}"))
    for name in record.required:
        own = [case for case in cases if case.subsystem == name]
        # A slice may hold none of a subsystem's working cases; merging the slices asks again.
        if name not in judging and (not record.shard or any(case.unavailable for case in own)):
            message = f"{name} is required, but judged nothing on {record.device}{_reasons(own)}"
            found.append(run_error(f"required.{name}", message))
    if not record.filtered and not record.shard and record.scale >= 1:
        for name, regimes in record.regimes.items():
            missed = [regime for regime, count in regimes.items() if not count]
            if missed and name not in red:  # a failure ends its case's search early
                found.append(run_error(f"regimes.{name}", f"{name} never reached: {', '.join(missed)}"))
    return found


def _reasons(cases: list[CaseResult]) -> str:
    reasons = dict.fromkeys(case.message for case in cases if case.outcome is Outcome.SKIPPED)
    return "".join(f"\n  skipped: {reason}" for reason in reasons) if cases else ": no case was selected"
