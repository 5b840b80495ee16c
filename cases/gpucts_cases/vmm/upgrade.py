"""Reads vmm's calls and known defects from files of version 1."""

from typing import Any

from gpucts.host import Call
from gpucts.upgrades import Upgrade
from gpucts_cases.kits.shapes import without

_STEPS = {"trespass": "expect_access_denied", "turn_over": "churn"}
_PHRASES = {
    "refusal = 'reading the chunks' edges: ": "a valid call failed: reading the chunk's edges: ",
    "reading the chunks' edges": "reading the chunk's edges",
    "refusal = '": "a valid call failed: ",
    ")', expected None": ")",
    "is no multiple of": "is not a multiple of",
    "mapped = True, expected False": "should not be mapped, but Retain finds a handle there",
    "enforcement = 'it succeeded', expected 'refused'": "a copy had no access, but it succeeded",
    ": it succeeded": ", but it succeeded",
    "it was refused, and the process then died": "the invalid call failed, and the process then died",
    "property card =": "property GPU =",
    "on being repeated": "of the steps, a valid call failed",
    "in tidying up or repeating": "after everything was freed",
}


def _upgrade_call(property_name: str, call: Call) -> Call:
    """The keys `misuse` and `last` have become steps that are marked as invalid."""
    if "steps" not in call:
        return call
    steps = [*call["steps"], *(step | {"invalid": True} for step in call.get("misuse", ()))]
    if "last" in call:
        steps += [call["last"] | {"invalid": True}, {"op": "exit"}]
    upgraded = without(call, "misuse", "last", "rivals") | {"steps": [*map(_upgrade_step, steps)]}
    if "rivals" in call:
        upgraded["concurrent_threads"] = call["rivals"]
    return upgraded


def _upgrade_step(step: dict[str, Any]) -> dict[str, Any]:
    upgraded = without(step, "card") | {"op": _STEPS.get(step["op"], step["op"])}
    if step.get("card"):
        upgraded["peer"] = True
    return upgraded


UPGRADE = Upgrade(_upgrade_call, phrases=_PHRASES, fact_values={"op": _STEPS})
