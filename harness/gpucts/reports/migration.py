"""Recovers fields from the text of reports that lack them: records of revision 1, and JUnit files.

This is the only code that reads the sentences in a run's results. Its patterns describe stored files, so they
must keep matching the wording of earlier releases.
"""

import bisect
import re
import shlex
from contextlib import suppress

from gpucts.record import TOO_LITTLE_CHECKED, CaseResult, ErrorMap, Outcome, RunRecord

_ERROR = re.compile(r"^  ((?:exception|crash|hang): .*)", re.MULTILINE)
_REPLAY = re.compile(r"\n  replay: gpucts replay (.*)")
_TOO_LITTLE = re.compile(r"the case (judged|checked) (nothing|next to nothing|too little)")
_AT_ZERO = re.compile(r"= -?0, allowed|allowed -?0 within")
_STAND_IN = re.compile("^ran on a stand-in: (.*)", re.MULTILINE)
_COORDINATE = re.compile(r"= (-?(?:inf|\d+(?:\.\d+)?(?:e[-+]\d+)?))")


def complete_record(record: RunRecord) -> None:
    for case in record.cases:
        complete_case(case)
    for error_map in record.maps.values():
        error_map.worst_cell = _worst_cell(error_map)


def complete_case(case: CaseResult, junit_output: str = "") -> None:
    """Fills in the case's fields from its message, and from the <system-out> of a JUnit file of ours."""
    if error := _ERROR.search(case.message):
        case.error = error[1]
    if commands := _REPLAY.findall(case.message):
        with suppress(ValueError):
            case.replay = shlex.split(commands[-1])
    if case.outcome is Outcome.ERROR and _TOO_LITTLE.match(case.message):
        case.cause = TOO_LITTLE_CHECKED
    if case.defect and case.outcome in (Outcome.KNOWN, Outcome.FIXED):
        case.summary = case.message.split(": ", 2 if case.outcome is Outcome.FIXED else 1)[-1]
    case.worst_at_zero = bool(case.worst and _AT_ZERO.search(case.worst.where))
    if stand_in := _STAND_IN.search(junit_output):
        case.stand_in = stand_in[1]


def _worst_cell(error_map: ErrorMap) -> str:
    point = zip((error_map.x, error_map.y), _COORDINATE.findall(error_map.worst_at), strict=False)
    cell = ",".join(str(bisect.bisect_right(axis.edges[1:-1], float(value))) for axis, value in point)
    return cell if cell in error_map.errors else ""
