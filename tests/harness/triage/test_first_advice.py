from types import SimpleNamespace

import pytest

from gpucts.engine.results import CallResult, Failure
from gpucts.known import entries
from gpucts.registry import subsystem_named
from gpucts.tally import Tally
from gpucts.triage import first_advice
from gpucts.verdict import Mismatch
from gpucts_cases.kits.operator_problems import CaptureInvalidated


def keys(subsystem, region, kind="wrong", problem=None, others=()):
    failure = Failure({}, kind, [Mismatch("output", "output = 1, allowed 2\nmore", problem=problem)])
    return first_advice.keys(subsystem_named(subsystem), failure, region, others)


@pytest.mark.parametrize(
    ("subsystem", "region", "uses"),
    [
        ("igamma", {"dtype": "bfloat16", "mode": ["inductor", "export"]}, ["igamma", "bfloat16", "compile"]),
        ("igamma", {"mode": ["eager", "graph"], "x": {"min": 1}}, ["igamma"]),
        ("igamma", {"dtype": ["float16", "bfloat16", "float32", "float64"]}, ["igamma"]),
        (
            "allocator",
            {"expandable": True, "capturing": True, "pool_entered": False},
            ["expandable", "graphs"],
        ),
        ("allocator", {"expandable": False}, None),
    ],
)
def test_uses_are_what_the_whole_region_needs(subsystem, region, uses):
    assert keys(subsystem, region).get("uses") == uses


def test_the_impact_is_left_out_unless_it_follows():
    assert keys("allocator", {}, "hang") == {"impact": "crash", "example": "output = 1, allowed 2"}
    assert "impact" not in keys("allocator", {})
    problem = CaptureInvalidated(error="")
    assert "impact" not in keys("igamma", {}, problem=problem)
    assert keys("igamma", {}, problem=problem, others=entries.load_all([]))["impact"] == "wrong-refusal"


@pytest.mark.parametrize(
    ("modes", "eager_fails", "advised"),
    [("vmap", False, True), ("vmap", True, False), (["eager", "vmap"], False, False)],
)
def test_eager_mode_is_advised_only_if_it_helps(modes, eager_fails, advised):
    failure = Failure({"functions": ["P"], "mode": "vmap"}, "wrong", [])

    def attempt(checked, call):
        return CallResult(Tally(results=1), failure if eager_fails or "mode" in call else None)

    checked = subsystem_named("igamma").property_named("values")
    found = first_advice.workaround(SimpleNamespace(attempt=attempt), checked, failure, {"mode": modes})
    assert ("workaround" in found) is advised
