"""Stored calls, scripts and JUnit text."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from lxml import etree

from gpucts.diagnosis import script
from gpucts.engine.results import Failure
from gpucts.errors import BadInput
from gpucts.host import Host
from gpucts.record import CaseResult, Outcome, RunRecord
from gpucts.reports import junit
from gpucts.repro import codec, reproducer
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch
from gpucts.workers import WorkerSpec

ARRAYS = arrays(
    st.sampled_from(["bool", "int32", "int64", "float16", "float32", "float64"]),
    array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9),
)


def assert_same(one, other):
    assert (one.dtype, one.shape) == (other.dtype, other.shape)
    assert repr(one.tolist()) == repr(other.tolist())


@given(ARRAYS, st.floats(), st.text())
def test_a_call_survives_strict_json(array, number, text):
    back = codec.decode(
        json.loads(json.dumps(codec.encode({"a": [array], "b": (number, text)}), allow_nan=False))
    )
    assert_same(back["a"][0], array)
    assert repr(back["b"]) == repr([number, text])


@given(ARRAYS, st.text())
def test_a_script_holds_its_call_and_outside_text_stays_text(array, text):
    message, spec = f"{text}\rraise SystemExit\n", WorkerSpec({"GPUCTS_ABSENT": None})
    call = {"a": array, "b": [text, float("-inf")]}
    checked = Property("p", "gpucts.host:Host", print, str, worker=lambda call: spec)
    source = script.write(checked, Failure(call, "crash", [Mismatch("q", "")]), Host("cpu"), message)
    names = {"__name__": __name__}
    exec(source, names)
    assert_same(names["CALL"]["a"].numpy(), array)
    assert names["CALL"]["b"] == call["b"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"array": [1], "dtype": "object"}, "dtype"),
        ({"array": [1, None], "dtype": "float32"}, "not a valid float32"),
        ({"array": [1.5], "dtype": "int64"}, "not a valid int64"),
        ({"array": [1], "dtype": "float64", "shape": [10**6, 10**6]}, "limit"),
        ({"array": [1], "dtype": "float64", "shape": [10**8]}, "limit"),
        ({"array": [], "dtype": "int64", "shape": [0, 10**15]}, "limit"),
        ({"array": [1], "dtype": "int64", "shape": [-1]}, r"call.shape\[0\]"),
        ({"array": [1], "dtype": "int64", "shap": [1]}, "unknown key 'shap'"),
        ({"steps": [{"size": 10**30}]}, r"call.steps\[0\].size .* 64 bits"),
        ({"array": [1, 2], "dtype": "int32", "shape": [3]}, "reshape"),
        ({"packed": codec.pack(bytes(10**6)), "dtype": "uint8", "shape": [4]}, "reshape"),
        ({"packed": "nonsense", "dtype": "uint8", "shape": [4]}, "bad value"),
        (json.loads("[" * 40 + "]" * 40), "nested"),
    ],
)
def test_a_bad_call_is_refused(value, cause):
    with pytest.raises(BadInput, match=cause):
        codec.decode(value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        ('{"format": "gpucts-run"}', "not a gpucts reproducer"),
        ('{"format": "gpucts-reproducer", "version": 9}', "reads versions 1 and 2"),
        ('{"format": "gpucts-reproducer", "version": 1}', "case is missing"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_reproducer_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "saved.json").write_text(content)
    with pytest.raises(BadInput, match=f"saved.json.*{cause}"):
        reproducer.load(tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"segment_reduce"', '"os"', "unknown subsystem 'os'"),
        ('"grant_known": false', '"grant_known": "false"', "grant_known must be true or false, not text"),
        ('"grant_known"', '"flaky": [3, 2], "grant_known"', "flaky must be"),
        ('"grant_known"', '"flaky": [1, 1000000000000], "grant_known"', "flaky must be"),
        ('"grant_known"', '"grant_knwon"', "unknown key 'grant_knwon'"),
        ('"reduce": "max"', '"reduce": "max", "usafe": true', "unknown key 'usafe' in call"),
        ('"reduce": "max"', '"reduce": "max", "reduce": "min"', "'reduce' twice"),
        ('"dtype": "float32"', '"dtype": "float23"', "dtype is .float23"),
    ],
)
def test_a_slip_in_an_edited_reproducer_is_refused_by_key(tmp_path, old, new, cause):
    stored = (Path(__file__).parents[2] / "stored/v1/segment_reduce.backward.max.float32.json").read_text()
    assert old in stored
    (tmp_path / "saved.json").write_text(stored.replace(old, new))
    with pytest.raises(BadInput, match=f"saved.json.*{cause}"):
        reproducer.load(tmp_path / "saved.json")


@given(st.text(st.characters()), st.floats(0, 1e5))
def test_junit_is_valid_whatever_the_text(junit_schema, text, seconds):
    cases = [CaseResult(f"op.{outcome}", outcome, f"]]><a>{text}" * 2000, seconds) for outcome in Outcome]
    report = etree.fromstring(junit.render(RunRecord("cpu", environment={"card": text}, cases=cases)))
    junit_schema.assertValid(report)
    kinds = {
        case.get("name")[3:]: [child.tag for child in case if "-" not in child.tag]
        for case in report.iter("testcase")
    }
    assert kinds == {
        **{name: [] for name in ("passed", "fixed")},
        **{name: ["skipped"] for name in ("known", "skipped")},
        **{name: ["failure"] for name in ("failed", "flaky")},
        **{name: ["error"] for name in ("crashed", "hung", "error", "not_run")},
    }
    assert len(report.find(".//failure").text) <= 8000
