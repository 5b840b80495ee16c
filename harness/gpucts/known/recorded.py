"""Finds the advice on the known defects in run records, also where a record holds none."""

from collections.abc import Iterable, Mapping
from functools import cache

from gpucts.known import entries
from gpucts.record import Advice, CaseResult, Outcome, RunRecord


@cache
def shipped() -> Mapping[str, Advice]:
    """Returns the advice of this installation's own entries, by the id of each one's case."""
    return {advice.case_id: advice for advice in entries.load_own_advice()}


def advice_of(case: CaseResult) -> Advice | None:
    """Returns None unless this is the case of a known defect.

    Older records and JUnit files hold no advice. They get that of the shipped entry with the same id, or else
    an unrated one.
    """
    if case.advice:
        return case.advice
    if not case.defect and not case.id.startswith(f"{case.subsystem}.known."):
        return None
    if case.id in shipped():
        return shipped()[case.id]
    return Advice(case.subsystem, case.defect, case.summary) if case.defect else None


def reproduced(records: Iterable[RunRecord]) -> list[Advice]:
    """Returns each known defect that reproduced on any of these devices, once."""
    cases = (case for record in records for case in record.cases if case.outcome is Outcome.KNOWN)
    return list({advice.case_id: advice for advice in map(advice_of, cases) if advice}.values())
