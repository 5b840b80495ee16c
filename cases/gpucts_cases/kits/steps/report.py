"""Passes what the checkers found in a program on to the verdict."""

from contextlib import nullcontext

from gpucts.host import Call
from gpucts.regions import Facts
from gpucts.verdict import Mismatch, Path, Verdict
from gpucts_reference.problems import Findings, Problem


def report_findings(findings: Findings, call: Call, verdict: Verdict) -> None:
    """Stops at the first problem that no known defect covers, since later ones mostly follow from it."""
    for goal, times in findings.goals_reached.items():
        verdict.reach(goal, times)
    steps = len(call["steps"])
    for number, problem in findings.problems:
        at: Path = ("steps", number - 1)
        when = f"after step {number}"
        if number == 0:
            at, when = ("start",), "before the first step"
        elif number > steps:
            at, when = ("cleanup",), "after everything was freed"
        mismatch = Mismatch(problem.quantity, f"{when}: {problem.sentence()}", at, problem=problem)
        if verdict.fail(mismatch, findings.facts.get(number)):
            break
    wrong = {number for number, _ in findings.problems if 0 < number <= steps}
    with verdict.aside() if findings.unreliable else nullcontext():
        verdict.count(max(findings.steps_checked - len(wrong), 0), "steps")


def report_problem(problem: Problem, verdict: Verdict, facts: Facts | None = None) -> None:
    """For a problem of the whole program, which a script asserts after the cleanup or after its rounds."""
    mismatch = Mismatch(problem.quantity, problem.sentence(), ("cleanup",), problem=problem)
    verdict.count(verdict.fail(mismatch, facts), "checks")


def failing_step(call: Call, mismatch: Mismatch) -> int:
    """Its number, from 1. That of the cleanup stands for a failure that belongs to no step."""
    match mismatch.at:
        case ("start",):
            return 0
        case ("steps", int(index)):
            return index + 1
    return len(call["steps"]) + 1
