"""Report folders with made-up results, written by the harness's own writer."""

import shlex
from contextlib import suppress
from pathlib import Path

from gpucts.record import Advice, Axis, CaseResult, ErrorMap, Outcome, RunRecord
from gpucts.reports import reportdir
from gpucts.util.files import write_atomically


def case(case_id, outcome="passed", **fields):
    judged = {} if outcome in ("skipped", "not_run") else {"elements": 10}
    return CaseResult(case_id, Outcome(outcome), **{"judged": judged} | fields)


def failure(case_id, cause="values: wrong P", message="P = 2, allowed 1", outcome="failed", error=""):
    fields = {"message": f"title\n  {error}" if error else message, "cause": cause, "error": error}
    return case(case_id, outcome, input="a [3]", reproducer="failures", **fields)


def witness(outcome, defect="pi"):
    saved = "known" if outcome == "known" else None
    fields = {"message": f"known defect {defect}: too few digits", "input": "a [25]", "reproducer": saved}
    return case(f"op.known.{defect}", outcome, defect=defect, summary="too few digits", **fields)


def defect(name, outcome="known", torch="", **fields):
    """The case of a known defect, with advice."""
    texts = {key: f"{name}'s {key}" for key in ("example", "workaround")} | {"summary": f"{name}'s sentence"}
    versions = {"torch": torch} if torch else {}
    advice = Advice("op", name, versions=versions, **texts | {"impact": "wrong-result"} | fields)
    return case(advice.case_id, outcome, message="why", defect=name, advice=advice)


def excused(case_id):
    return case(
        case_id, "known", message="every result was an expected failure", judged={}, excused={"pi": 10}
    )


def junit(path, body, attributes=""):
    """Another producer's."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"<testsuites><testsuite name='suite' {attributes}>{body}</testsuite></testsuites>")


def error_map(errors, known=None, failed=()):
    return ErrorMap(Axis("a", (0, 1, 2, 3)), Axis("x", (10, 20, 30)), errors, known or {}, list(failed))


def write(folder, *cases, device="cuda-0", day=1, options="", **fields):
    defaults = {
        "started": f"2030-01-{day:02}T01:00:00+00:00",
        "profile": "nightly",
        "environment": {"card": "A"},
    }
    record = RunRecord(device, cases=list(cases), **defaults | fields)
    for result in record.cases:
        if result.reproducer in reportdir.REPRODUCER_FOLDERS:
            result.reproducer = f"{result.reproducer}/{record.name}/{result.id}.json"
            write_atomically(Path(folder, result.reproducer), f"input from {folder}")
            if result.outcome.red:
                write_atomically(Path(folder, result.reproducer).with_suffix(".py"), "script")
                arguments = f"/on/the/runner/{result.reproducer} {options}".rstrip()
                result.message += f"\n  replay: gpucts replay {arguments}"
                with suppress(ValueError):  # a test may pass options that are not quoted properly
                    result.replay = shlex.split(arguments)
    reportdir.write(Path(folder), record)
    return record


def as_revision_1(folder):
    """Makes the folder's records look like those of a release that stored some things only as text."""
    for path in Path(folder).glob("run-*.json"):
        path.write_text(path.read_text().replace(',"revision":2', ""))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
