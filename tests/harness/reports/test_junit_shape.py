"""The check behind the `junit_schema` fixture, without any outside schema."""

import pytest
from junit_shape import JUnitSchema
from lxml import etree

from gpucts.record import CaseResult, Outcome, RunRecord, WorstError
from gpucts.reports import junit

CASES = [CaseResult("op.a", Outcome.PASSED, seconds=0.25), CaseResult("op.b", Outcome.FAILED, "wrong", 1.5)]
SOUND = junit.render(RunRecord("cpu", cases=CASES)).decode()


def test_our_report_is_accepted_as_a_tree_and_as_an_element():
    root = etree.fromstring(SOUND.encode())
    JUnitSchema().assertValid(root)
    JUnitSchema().assertValid(root.getroottree())


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("testsuites", "results", "the root is <results>"),
        ("<testsuites ", '<testsuites skipped="0" ', "<testsuites> has skipped"),
        ("</testsuite>", "<testsuite/></testsuite>", "<testsuite> holds"),
        ("</testsuites>", "<testsuite/></testsuites>", "<testsuites> holds"),
        ('name="op.a"', 'name="op.a" file="test_a.py"', "<testcase> has file"),
        ('name="op.a"', 'name=" "', "<testcase> has name"),
        ('name="op.a"', f'name="{"a" * 513}"', "<testcase> has name"),
        ('name="op.a"', 'name="op.b"', "is there twice"),
        (' classname="cpu.op"', "", "lacks classname"),
        ('time="1.75"', 'time="1.7501"', "has time"),
        ('time="0.25"', 'time="1e-05"', "has time"),
        ("<failure", "<properties/><failure", "<testcase> holds"),
        ("<failure", '<skipped type="x"/><failure', "<testcase> holds"),
        (">wrong<", "><", "not its body"),
        (' message="wrong"', "", "not its body"),
        ("wrong", "é" * 33_000, "too long a text"),
        ('failures="1"', 'failures="0"', "miscounts its failures"),
        ('tests="2"', 'tests="3"', "miscounts its tests"),
        (' errors="0"', "", "lacks errors"),
        (' value="cpu"', "", "lacks value"),
        ("</testsuite>", "<testcase/>" * 5000 + "</testsuite>", "too large"),
    ],
    ids=lambda text: text[:24],
)
def test_a_shape_that_breaks_a_dashboard_is_rejected(old, new, problem):
    assert old in SOUND
    with pytest.raises(AssertionError, match=problem):
        JUnitSchema().assertValid(etree.fromstring(SOUND.replace(old, new).encode()))


def test_a_schema_is_asked_too(tmp_path):
    (tmp_path / "empty.xsd").write_text('<schema xmlns="http://www.w3.org/2001/XMLSchema"/>')
    with pytest.raises(etree.DocumentInvalid):
        JUnitSchema(tmp_path / "empty.xsd").assertValid(etree.fromstring(SOUND.encode()))


@pytest.mark.parametrize(("outcome", "shown"), [(Outcome.PASSED, True), (Outcome.FAILED, False)])
def test_a_failed_case_has_no_worst_error_within_its_tolerance(outcome, shown):
    case = CaseResult("op.a", outcome, worst=WorstError(0.04, "x = 1"))
    assert (b"worst error" in junit.render(RunRecord("cpu", cases=[case]))) == shown
