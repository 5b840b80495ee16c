"""Stored calls, scripts and JUnit text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from lxml import etree

from gpucts import codec, junit, reproducer, script
from gpucts.errors import BadInput
from gpucts.host import Host
from gpucts.record import CaseResult, Outcome, RunRecord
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
    source = script.write("gpucts.host:Host", call, Host("cpu"), spec, message, Mismatch("q", ""), None)
    names = {"__name__": __name__}
    exec(source, names)
    assert_same(names["CALL"]["a"].numpy(), array)
    assert names["CALL"]["b"] == call["b"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"array": [1], "dtype": "object"}, "dtype"),
        ({"array": [1, None], "dtype": "float32"}, "no float32"),
        ({"array": [1.5], "dtype": "int64"}, "no int64"),
        ({"array": [1], "dtype": "float64", "shape": [10**6, 10**6]}, "limit"),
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
        ('{"format": "gpucts-reproducer", "version": 9}', "reads version 1"),
        ('{"format": "gpucts-reproducer", "version": 1}', "'subsystem' is missing"),
        ('{"format": "gpucts-reproducer", "version": 1, "subsystem": "os"}', "unknown subsystem"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_reproducer_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "saved.json").write_text(content)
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
