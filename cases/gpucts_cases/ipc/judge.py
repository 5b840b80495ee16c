"""How each kind of call is checked."""

from collections.abc import Iterator
from statistics import median_low

from gpucts.host import Call, Observation
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases.ipc.calls import final_model, steps_of
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.steps.cleanup import cleanup_steps
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.segments import check_segment_mode, cover_settings, settings_of
from gpucts_cases.kits.steps.report import report_findings, report_problem
from gpucts_reference.allocator.rounds import WARM_UP, most_chunks
from gpucts_reference.interval import Interval
from gpucts_reference.ipc import import_space, whole_gpu_space
from gpucts_reference.ipc.checkers import run_checkers
from gpucts_reference.ipc.history import History
from gpucts_reference.ipc.model import Effects, Model, Options
from gpucts_reference.ipc.observation import ProgramObservation, RoundsObservation, StepObservation
from gpucts_reference.ipc.problems import DriverHandleChanged, FdsHeld


def _moments(
    steps: list[IpcStep], program: ProgramObservation, model: Model
) -> Iterator[tuple[str, Effects, StepObservation]]:
    for step, seen in zip(steps, program.steps, strict=True):
        yield step.op, step.take(model), seen
    for step in cleanup_steps(model):
        step.take(model)
    yield "cleanup", Effects(collected_in=frozenset(model.running), ends_program=True), program.cleanup


def judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    program: ProgramObservation = observation["program"]
    steps, model = steps_of(call), Model(Options(sends_empty_tensors=program.sends_empty_tensors))
    history = History(model, settings_of(call).expandable_segments)
    report_findings(run_checkers(history, _moments(steps, program, model)), call, verdict)
    cover_settings(call, verdict)
    verdict.cover(*(feature for step in steps for feature in step.needs()))
    if program.sends_empty_tensors and any(seen.imported for seen in program.steps):
        verdict.cover("empty tensors")
    if not verdict.mismatches:
        judge_leaks(observation, verdict, "leak")


def judge_rounds(call: Call, observation: Observation, verdict: Verdict) -> None:
    """The medians leave out what happens only once, or now and then."""
    seen: RoundsObservation = observation["rounds"]
    check_segment_mode(call, seen.segment_kinds, verdict)
    sizes = [memory.size for memory in final_model(call).memories]
    if (fds := median_low(seen.extra_fds[WARM_UP:])) > 0:
        report_problem(FdsHeld(count=fds, at_most_one_per_chunk=fds <= sum(map(most_chunks, sizes))), verdict)
    else:
        verdict.count(1, "checks")
    taken = max(0, median_low(seen.extra_address_space[WARM_UP:]))
    facts = {"whole_card_each": Interval.between(0, 0, whole_gpu_space(sizes, seen.capacity))}
    allowed = Interval.between(sum(sizes), 0, import_space(sizes))
    verdict.within("address space of the imports", taken, allowed, facts, unit=None, in_bytes=True)
    exported = sum(map(settings_of(call).footprint, sizes))
    judge_leaks(observation, verdict, "leak", lambda counter, loss: {"share_of_exports": loss / exported})


def judge_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    check_segment_mode(call, observation["segment_kinds"], verdict)
    judge_leaks(observation, verdict, "leak")


def judge_handles(call: Call, observation: Observation, verdict: Verdict) -> None:
    if count := observation["differing bytes"]:
        problem = DriverHandleChanged(differing_bytes=count)
        at = ("differing bytes",)  # for the full script, since this call has no steps
        mismatch = Mismatch(problem.quantity, problem.sentence(), at, (), count, "got > 0", problem=problem)
        verdict.count(verdict.fail(mismatch), "checks")
    else:
        verdict.count(1, "checks")
