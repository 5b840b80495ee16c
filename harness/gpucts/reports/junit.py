"""A run record as JUnit, in the one shape that all the common dashboards read."""

import io
import re
from collections import Counter

from junitparser import Error, Failure, JUnitXml, Skipped, SystemOut, TestCase, TestSuite

from gpucts.record import CLASS_SEPARATOR, CaseResult, Outcome, RunRecord

_MAX_TEXT = 8000
_MAX_NAME = 500
# junitparser writes these raw, and one of them makes the whole file unreadable.
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _text(text: str, limit: int = _MAX_TEXT) -> str:
    clean = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
    return clean if len(clean) <= limit else f"{clean[: limit - 1]}…"


def render(*records: RunRecord) -> bytes:
    report, suites = JUnitXml("gpucts"), [*map(_suite, records)]
    for suite in suites:
        report.append(suite)
    for total in ("tests", "failures", "errors", "time"):  # Jenkins's schema has no "skipped" here
        setattr(report, total, round(sum(getattr(suite, total) for suite in suites), 3))
    content = io.BytesIO()
    report.write(content, pretty=False)
    return content.getvalue()


def testcases(record: RunRecord) -> list[TestCase]:
    return [_testcase(record, case) for case in record.cases]


def _suite(record: RunRecord) -> TestSuite:
    suite = TestSuite(_text(f"gpucts.{record.name}"))
    suite.timestamp = _text(record.started)
    properties = {name: getattr(record, name) for name in ("device", "profile", "seed", "scale")}
    properties |= {"label": record.label} if record.label else {}
    properties |= {"shard": "{}/{}".format(*record.shard)} if record.shard else {}
    for name, value in (properties | record.environment).items():
        suite.add_property(_text(name), _text(str(value)))
    suite.extend(testcases(record))
    kinds = Counter(_kind(case.outcome) for case in record.cases)  # junitparser's own count is slow
    suite.tests, suite.time = len(record.cases), round(sum(case.seconds for case in record.cases), 3)
    suite.failures, suite.errors, suite.skipped = kinds[Failure], kinds[Error], kinds[Skipped]
    return suite


def _kind(outcome: Outcome) -> type[Failure | Error | Skipped] | None:
    if outcome in (Outcome.PASSED, Outcome.FIXED):
        return None
    return Failure if outcome in (Outcome.FAILED, Outcome.FLAKY) else Error if outcome.red else Skipped


def _testcase(record: RunRecord, case: CaseResult) -> TestCase:
    group, foreign, name = case.id.partition(CLASS_SEPARATOR)
    if not foreign:
        group, name = case.subsystem, case.id
    testcase = TestCase(_text(name, _MAX_NAME), _text(f"{record.name}.{group}"), round(case.seconds, 3))
    if kind := _kind(case.outcome):
        result = kind(_text(case.message), case.outcome)
        result.text = _text(case.message)
        testcase.result = [result]
    if details := _details(case):
        testcase.append(SystemOut(_text("\n".join(details))))
    return testcase


def _details(case: CaseResult) -> list[str]:
    lines = [case.message] if case.message and _kind(case.outcome) is None else []
    lines += [f"ran on a stand-in: {case.stand_in}"] if case.stand_in else []
    if case.examples:
        amounts = [f"{case.examples} inputs", *(f"{count} {unit}" for unit, count in case.judged.items())]
        weak = f"; {case.weak} more had too wide a tolerance to count" if case.weak else ""
        lines.append(f"checked {', '.join(amounts)}{weak}")
    if case.worst and not case.outcome.red:  # it covers only the results within tolerance
        lines.append(f"worst error, {case.worst.share:.3g} of its tolerance: {case.worst.where}")
    lines += [
        f"{count} expected failures, covered by known defect {name}" for name, count in case.excused.items()
    ]
    lines += [
        f"{count} inputs not run, because they would trigger known defect {name}"
        for name, count in case.steered.items()
    ]
    lines += [f"{count} inputs not run: {reason}" for reason, count in case.unrun.items()]
    lines += [f"cost: {name}: {figure}" for name, figure in case.costs.items()]
    return lines + [f"recorded: {question}: {answer}" for question, answer in case.behaviour.items()]
