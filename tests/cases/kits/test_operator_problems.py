"""The problems that all operators share, and sites' version 1 entries that match their earlier messages."""

import numpy as np
import pytest
import torch

from gpucts.host import Host
from gpucts.known import entries
from gpucts.listing import Listing
from gpucts.verdict import Verdict
from gpucts_cases import tensors
from gpucts_cases.igamma.subsystem import IGAMMA
from gpucts_cases.kits import operator_problems as problems
from gpucts_cases.kits import operators
from gpucts_cases.kits.elementwise.subsystem import subsystem
from gpucts_cases.kits.timing import GrowsTooFast, TooSlow
from gpucts_cases.kits.worker import tracing
from gpucts_cases.kits.worker.programs import Program
from gpucts_cases.segment_reduce.subsystem import INVALID, REDUCTION, SUBSYSTEM

CALL = {"reduce": "sum", "dtype": "float32", "data": np.ones(2, np.float32), "lengths": np.array([2])}
RIGHT = {"output": np.array([2.0]), "results": 1, "side effects": [], "backend": "cuda"}
ENTRY = """
version = 1
[[defect]]
id = "a"
subsystem = "segment_reduce"
summary = "A defect"
scope = {{ backends = ["cuda"] }}
region = {region}
ceiling = {{ message = "{message}" }}
witness.property = "reduction"
witness.call.reduce = "sum"
witness.call.dtype = "float32"
witness.call.data = {{ array = [1], dtype = "float32" }}
witness.call.lengths = {{ array = [1], dtype = "int64" }}
"""


def mismatches(checked, call, seen, known=()):
    checked.judge(call, seen, verdict := Verdict(checked.facts(call), known))
    return verdict.mismatches


def site_entry(tmp_path, message, region='{ reduce = "sum" }'):
    (path := tmp_path / "site.toml").write_text(ENTRY.format(message=message, region=region))
    return entries.load(path)


@pytest.mark.parametrize(
    ("message", "seen"),
    [
        ("it was ruined", {"refusal": "not permitted when stream is capturing"}),
        ("capture: it was ruined, not refused: not permitted", {"refusal": "not permitted during capture"}),
        ("not refused cleanly: INTERNAL", {"refusal": "INTERNAL ASSERT FAILED"}),
        ("fell back to eager without a word", {"fell back": True}),
        ("traced outcome = 'a result'", {"traced outcome": "a result", "outcome": "an exception"}),
        ("result: traced shape = [", {"metadata": [{"traced": {"shape": [3]}, "eager": {"shape": [1]}}]}),
    ],
)
def test_an_entry_still_matches_the_failure_whose_earlier_message_it_quotes(tmp_path, message, seen):
    call, known = CALL | {"mode": "graph"}, site_entry(tmp_path, message)
    assert mismatches(REDUCTION, call, RIGHT | seen)
    assert not mismatches(REDUCTION, call, RIGHT | seen, known)
    assert mismatches(REDUCTION, call, RIGHT | {"side effects": ["data was modified"]}, known)


def test_an_entry_still_matches_an_internal_error_on_an_invalid_input(tmp_path):
    call = CALL | {"lengths": np.array([3])}
    seen = {"outcome": "an exception", "message": "INTERNAL ASSERT FAILED", "side effects": []}
    assert mismatches(INVALID, call, seen)
    assert not mismatches(INVALID, call, seen, site_entry(tmp_path, "refusal: not a clean one: INTERNAL"))


def test_a_drafted_entry_for_a_result_that_does_not_repeat_still_matches(tmp_path):
    effect = tensors.SideEffect("a second run gave other bits, in deterministic mode", kind="not_repeatable")
    seen = RIGHT | tensors.side_effects([effect], Host("cpu"))
    assert mismatches(REDUCTION, CALL, seen)
    assert not mismatches(REDUCTION, CALL, seen, site_entry(tmp_path, "other bits", '{ tensor = "a" }'))


def test_every_elementwise_operator_gets_the_problems_and_the_upgrade():
    declared = subsystem(IGAMMA)
    assert {*SUBSYSTEM.problems} - {*declared.problems} == {TooSlow, GrowsTooFast}
    assert declared.upgrade == SUBSYSTEM.upgrade


def test_damage_to_an_input_becomes_problems_that_name_it():
    placed = tensors.Placed(torch.ones(3), None, "cpu")
    placed.tensor.neg_().unsqueeze_(0)
    seen = tensors.side_effects([*tensors.side_effects_on({"x": placed}), "anything else"], Host("cpu"))
    operators.judge_side_effects(seen, verdict := Verdict())
    assert {(each.problem.code(), each.problem.tensor) for each in verdict.mismatches} == {
        ("lost_copy_on_write", "x"),
        ("input_modified", "x"),
        ("unexpected_side_effect", "x"),
        ("unexpected_side_effect", ""),
    }


def test_a_known_defect_can_name_the_kind_of_a_side_effect_but_not_its_sentence():
    assert set(entries.fields_of(problems.UnexpectedSideEffect)) == {"tensor", "kind"}


def script_for(call, seen):
    listing = Listing(call, mismatches(REDUCTION, call, seen)[0], "wrong", seen, Host("cpu"), ask=None)
    REDUCTION.script(listing)
    return listing


def test_an_exception_while_tracing_is_not_taken_for_a_wrong_shape():
    def apply(tensor):
        return tensor[5] if tensor.is_meta else tensor

    metadata = tracing.traced_and_real(Program("", apply, [torch.ones(1)], None, [], list), "meta")
    listing = script_for(CALL | {"mode": "meta"}, {"metadata": metadata})
    assert type(listing.mismatch.problem) is problems.TracingRaised
    assert listing.raises == "IndexError"


@pytest.mark.parametrize(
    ("seen", "assertion"),
    [
        ({"output": np.ones(3)}, "assert out.shape == (1,)"),
        ({"grad": np.ones(3)}, "assert data.grad.shape == (2,)"),
        (
            tensors.side_effects([tensors.SideEffect("", "data", "modified")], Host("cpu")),
            "torch.testing.assert_close(data.detach(), before",
        ),
    ],
)
def test_a_script_asserts_what_was_wrong_and_passes_on_a_right_torch(seen, assertion):
    listing = script_for(CALL | {"upstream": np.ones(1, np.float32)}, RIGHT | {"grad": np.ones(2)} | seen)
    assert listing.lines[-1].startswith(assertion)
    exec(listing.source("title", 60), {})
