"""Judges a last step that cuda.h does not allow. What may be demanded depends on what it says of the step."""

from typing import Any

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.vmm.calls import last_objection, show_step
from gpucts_cases.vmm.judge import Referee
from gpucts_reference.vmm_contract import Kind


def judge_last_step(call: Call, observation: Observation, verdict: Verdict) -> None:
    referee = Referee(call, {"tidying": None} | observation, verdict)
    if not referee.follow():
        return
    step, last, (kind, reason) = call["last"], observation["last"], last_objection(call)
    context = f"{show_step(step)}, where {reason}"
    verdict.count(1, "steps")
    verdict.record(context, _outcome(step, last))
    if kind is Kind.FORBIDDEN:
        stopped = bool(last.get("died") or last["refused"])
        facts = {"op": step["op"], "by": step["by"], "mapped": "not fully mapped" not in reason}
        at = ("last", "refused")
        if verdict.expect("enforcement", stopped, f"{context}: it succeeded", facts, at=at, got=None):
            referee.judge_state(
                observation["bystander"], ("bystander",), f"the refusal of {context}", process=0
            )
    elif kind is Kind.MISUSE and last.get("refused"):
        message = f"{context}: it was refused, and the process then died"
        if verdict.expect("survival", "state" in last, message):
            referee.judge_state(last["state"], ("last", "state"), f"the refusal of {context}")


def _outcome(step: dict[str, Any], last: dict[str, Any]) -> str:
    if last.get("refused"):
        return f"refused: {last['refused']}"
    if last.get("died"):
        return "the process died"
    if step["op"] == "read":
        return "it gives zeros" if set(last["result"]) == {"zeros"} else "it gives other bytes than zeros"
    if step["op"] == "unmap":
        kept = [chunk for chunk, found in last["state"][step["reservation"]].items() if found.get("mapped")]
        return f"accepted, but chunks {kept} stay mapped" if kept else "accepted"
    return "accepted"
