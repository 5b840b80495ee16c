"""How each kind of call is checked."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.steps.report import report_findings
from gpucts_cases.vmm import facts
from gpucts_cases.vmm.calls import steps_of
from gpucts_cases.vmm.goals import goals_of
from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.contents import Read
from gpucts_cases.vmm.steps.ranges import Unmap
from gpucts_reference.problems import Findings, Problem
from gpucts_reference.vmm.checkers import problems_of_step
from gpucts_reference.vmm.contract import Kind
from gpucts_reference.vmm.history import History
from gpucts_reference.vmm.model import Effects, Model
from gpucts_reference.vmm.observation import FdConvention, ProgramObservation, StepObservation
from gpucts_reference.vmm.problems import (
    AccessNotDenied,
    CallFailed,
    CallFailedOnRepeat,
    DiedAfterError,
    ProblemInProcess,
)

_HIP_CHANGES_CONVENTION_IN = (7, 0)
"""Earlier releases take a pointer, and later ones the value. 7.0 got the change as a backport."""


def _check_step(history: History, step: VmmStep, seen: StepObservation) -> list[Problem]:
    """Applies the step to the model, unless its call failed. A failed call must have changed nothing."""
    history.advance(step.process, Effects() if seen.error else step.apply(history.model), seen)
    return problems_of_step(history)


def _valid_steps(
    steps: list[VmmStep], program: ProgramObservation
) -> Iterator[tuple[int, VmmStep, StepObservation]]:
    """Yields those that ran before any invalid one, each with its number."""
    for number, step in enumerate(steps, 1):
        seen = program.steps[number - 1]
        if step.invalid:
            return
        if not seen.skipped:
            yield number, step, seen
        if seen.error and not step.may_go_on_after_error:
            return


def _check_valid_steps(call: Call, program: ProgramObservation, verdict: Verdict) -> History | None:
    """Returns the history, unless a failure or an error has ended the program."""
    steps, history, findings = steps_of(call), History(program.chunk), Findings()
    stopped = bool(program.cleanup_error)
    for number, step, seen in _valid_steps(steps, program):
        problems: list[Problem] = []
        if seen.error:
            problems.append(CallFailed(error=seen.error))
        else:
            findings.goals_reached.update(goals_of(step, history.model, program.chunk))
        if seen.error and not step.may_go_on_after_error:
            stopped = True
        else:
            problems += _check_step(history, step, seen)
        findings.problems += [(number, problem) for problem in problems]
        findings.steps_checked += 1
    if program.cleanup_error:
        findings.problems.append((len(steps) + 1, CallFailed(error=program.cleanup_error)))
    for number, each in program.errors_in_rounds.items():
        problem = CallFailedOnRepeat(error=each.error, round=each.round, planned_rounds=call.get("reuse", 0))
        findings.problems.append((number, problem))
    if findings.problems:
        _add_facts(findings, steps, program)
    report_findings(findings, call, verdict)
    return None if stopped or verdict.mismatches else history


def _add_facts(findings: Findings, steps: list[VmmStep], program: ProgramObservation) -> None:
    """They are slow to work out for every step, and only those of a step with a problem are asked for."""
    model, wanted = Model(), {number for number, _ in findings.problems}
    for number, step, seen in _valid_steps(steps, program):
        if number in wanted:
            findings.facts[number] = {**facts.of_step(model, step)}
        if not seen.error:
            step.apply(model)


def judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    if _check_valid_steps(call, observation["program"], verdict):
        with verdict.aside():
            judge_leaks(observation, verdict)


def judge_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    program: ProgramObservation = observation["program"]
    with verdict.aside():
        history = _check_valid_steps(call, program, verdict)
    if history:
        judge_leaks(observation, verdict, facts=partial(facts.of_leak, call, program.chunk))


def judge_outside_contract(call: Call, observation: Observation, verdict: Verdict) -> None:
    """What may be demanded of the invalid step depends on what cuda.h says about it."""
    program: ProgramObservation = observation["program"]
    with verdict.aside():
        history = _check_valid_steps(call, program, verdict)
    *_, step, exit_step = steps_of(call)
    number = len(call["steps"]) - 1
    if history is None or (seen := program.steps[number - 1]).skipped:
        return
    violation, step_facts = step.violation(history.model), {**facts.of_step(history.model, step)}
    assert violation is not None

    def report(at: int, problems: list[Problem], outcome: str = "") -> None:
        found = [replace(p, invalid_step=outcome) if isinstance(p, ProblemInProcess) else p for p in problems]
        report_findings(Findings([(at, problem) for problem in found], {at: step_facts}), call, verdict)

    question = f"{replace(step, invalid=False)}, where {violation.reason}"
    if violation.kind is not Kind.FORBIDDEN:
        verdict.count(1, "steps")
        verdict.record(question, _outcome(step, seen))
        if violation.kind is Kind.MISUSE and seen.error:
            report(number, [DiedAfterError()] if seen.died else _check_step(history, step, seen), "failed")
    elif seen.error or seen.died:
        verdict.count(1, "checks")
        verdict.record(question, _outcome(step, seen))
        report(number + 1, _check_step(history, exit_step, program.steps[number]), "failed")
    else:
        report(number, [AccessNotDenied(reason=violation.reason)])
        with verdict.aside():
            verdict.record(question, _outcome(step, seen))
        if not verdict.mismatches:  # an expected failure, but only if it did just what a granted access does
            report(number, _check_step(history, step, seen), "succeeded")


def _outcome(step: VmmStep, seen: StepObservation) -> str:
    """Run records keep these answers, and `compare` shows any change in them."""
    if seen.error:
        return f"refused: {seen.error}"
    if seen.died:
        return "the process died"
    if isinstance(step, Read) and not step.first_page_only:
        return (
            "it gives zeros" if set(seen.result_as(list)) == {"zeros"} else "it gives other bytes than zeros"
        )
    if isinstance(step, Unmap):
        assert seen.state is not None
        chunks = seen.state[step.reservation]
        # A chunk that should be mapped has an access or an error.
        kept = [at for at, found in chunks.items() if found.mapped and not found.access and not found.error]
        return f"accepted, but chunks {kept} stay mapped" if kept else "accepted"
    return "accepted"


def judge_convention(call: Call, observation: Observation, verdict: Verdict) -> None:
    """The import must take the fd in the way that the driver's version announces."""
    seen = cast(FdConvention, observation)
    found, version = seen["convention"], seen["version"]
    attempts = "; ".join(f"by {way}: {outcome}" for way, outcome in seen["attempts"].items())
    verdict.record("the import takes the fd by", found)
    message = f"no way of passing the fd gives the exported contents ({attempts})"
    if not verdict.expect("fd import", found != "none", message, at=("convention",), got=found):
        return
    hip = tuple(version) if version and seen["backend"] == "rocm" else None
    if hip != _HIP_CHANGES_CONVENTION_IN:
        expected = "pointer" if hip and hip < _HIP_CHANGES_CONVENTION_IN else "value"
        context = f"a PyTorch that chooses by version cannot import on this runtime ({attempts})"
        verdict.equal("fd convention", found, expected, at=("convention",), context=context)
