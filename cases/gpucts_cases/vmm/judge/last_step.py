"""Judges a last step that cuda.h does not allow. What may be demanded depends on what it says of the step."""

from typing import Any

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.vmm.calls import last_objection, show_step
from gpucts_cases.vmm.facts import of_step
from gpucts_cases.vmm.judge.sequence import SequenceJudge
from gpucts_reference.vmm import Step
from gpucts_reference.vmm.contract import Kind


def judge_last_step(call: Call, observation: Observation, verdict: Verdict) -> None:
    judge = SequenceJudge(call, observation, verdict)
    with verdict.aside():
        if not judge.follow() or "last" not in observation:
            return
    step, last, (kind, reason) = call["last"], observation["last"], last_objection(call)
    context = f"{show_step(step)}, where {reason}"
    if kind is Kind.FORBIDDEN:
        _judge_forbidden(judge, step, observation, verdict, context)
        return
    verdict.count(1, "steps")
    verdict.record(context, _outcome(step, last))
    if kind is Kind.MISUSE and last.get("refused"):
        message = f"{context}: it was refused, and the process then died"
        if verdict.expect("survival", "state" in last, message):
            judge.judge_state(last["state"], ("last", "state"), f"the refusal of {context}")


def _judge_forbidden(
    judge: SequenceJudge, step: Step, observation: Observation, verdict: Verdict, context: str
) -> None:
    last, facts = observation["last"], of_step(judge.model, step)
    stopped = bool(last.get("died") or last["refused"])
    verdict.expect("enforcement", stopped, f"{context}: it succeeded", facts, at=("last", "refused"))
    with verdict.aside():
        verdict.record(context, _outcome(step, last))
        if stopped:
            judge.judge_state(observation["survivor"], ("survivor",), f"the refusal of {context}", 0)
        elif not verdict.mismatches:  # excused, but only if it did just what a granted access does
            judge.judge_step(step, last, ("last",), context)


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
