"""How each kind of call is checked."""

from collections.abc import Iterator, Sequence
from statistics import median_low

import numpy as np

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.allocator.calls import steps_of
from gpucts_cases.allocator.facts import cycle_of, option_facts
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.base import setup_of
from gpucts_cases.allocator.steps.pools import NewPool, SleepAndWake
from gpucts_cases.allocator.steps.transfers import TransferStep
from gpucts_cases.allocator.steps.workloads import WorkloadStep
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.segments import check_segment_mode, cover_settings, settings_of
from gpucts_cases.kits.steps.report import report_findings, report_problem
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import rounds
from gpucts_reference.allocator.checkers import (
    Checker,
    all_checkers,
    checkers_without_the_trace,
    run_checkers,
)
from gpucts_reference.allocator.checkers.peer import check_pass_through
from gpucts_reference.allocator.contents import right_readings
from gpucts_reference.allocator.experiments import AFTER_EACH, Readings, Unspecified, check_readings
from gpucts_reference.allocator.history import History, Moment
from gpucts_reference.allocator.model import STREAMS, Block, Effects, Model
from gpucts_reference.allocator.observation import (
    ChurnObservation,
    CycleObservation,
    PeerObservation,
    ProgramObservation,
    ReleaseObservation,
    TransfersObservation,
)
from gpucts_reference.allocator.problems.blocks import WrongByte
from gpucts_reference.allocator.problems.memory import CacheNotReturned, FdsHeld, MemoryLeft
from gpucts_reference.allocator.problems.process import (
    ExitFailed,
    ReferencesLost,
    StreamUnusable,
    WrongBackend,
)
from gpucts_reference.allocator.spans import first_overlap, show
from gpucts_reference.allocator.transfers import Buffers
from gpucts_reference.allocator.workloads import Workload, WorkloadObservation, check_cleanup, check_step
from gpucts_reference.interval import Interval
from gpucts_reference.problems import Findings


def _moments(steps: list[AllocatorStep], program: ProgramObservation, model: Model) -> Iterator[Moment]:
    """Takes each step on the model, with the outcome that it had in the worker."""
    row_sums = Block(program.row_sums_size, STREAMS, None, 0, None)
    yield Moment("allocate", 0, Effects(allocated=[row_sums], may_release=True), program.start)
    for step, seen in zip(steps, program.steps, strict=False):
        capture, skipped, outcome = model.capture, not step.can_run(model), seen.ending.outcome
        effects = step.take(model, failed=outcome != "done")
        now = Moment("skipped" if skipped else step.op, step.thread, effects, seen, skipped)
        now.may_ruin_capture = bool(capture and capture.disturbed)
        if outcome == "capture failed":
            effects.freed += model.discard_capture()
            if capture:
                now.invalid_pool = capture.graph.pool
            elif effects.capture_failure == "synchronize":
                now.invalid_pool = effects.allocated[0].pool
        yield now
    if program.cleanup:
        capture, freed = model.capture, [*model.blocks.values(), row_sums]
        effects = Effects(
            freed=freed, may_release=True, empties_cache=True, ends_program=True, waits_first=True
        )
        now = Moment(
            "finish", 0, effects, program.cleanup, may_ruin_capture=bool(capture and capture.disturbed)
        )
        if capture and program.cleanup.ending.outcome == "capture failed":
            now.invalid_pool = capture.graph.pool
        model.free_everything()
        yield now


def _check_program(
    call: Call, program: ProgramObservation, verdict: Verdict, checkers: Sequence[Checker]
) -> None:
    steps, model = steps_of(call), Model()
    history = History(settings_of(call), model, reads_contents=not call.get("untouched"))
    findings = run_checkers(history, _moments(steps, program, model), checkers)
    if call.get("crowded"):  # the limit is then the driver's, and moves when another process ends
        findings.problems = [found for found in findings.problems if found[1].quantity != "cap"]
    if program.exit_status:
        findings.problems.append((len(steps), ExitFailed(status=program.exit_status)))
        findings.facts[len(steps)] = history.facts()
    report_findings(findings, call, verdict)
    cover_settings(call, verdict)
    exercised = {
        pools_for(call["settings"]): "block in a pool" in findings.goals_reached,
        "orderly exits": program.exit_status is not None,
        "driver call counts": "num_device_alloc" in program.start.snapshot.statistics,
        "exhaustion": call.get("crowded") and "out of memory" in findings.goals_reached,
        "refusals": any(seen.ending.injected_errors for seen in program.steps),
        "sleep": SleepAndWake.op in findings.goals_reached,
        "pinned statistics": any(seen.pinned_statistics for seen in program.steps),
    }
    verdict.cover(*(feature for feature in exercised if exercised[feature]))
    verdict.cover(*(step.kind for step in steps if isinstance(step, NewPool)))


def judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    _check_program(call, observation["program"], verdict, all_checkers())
    if not verdict.mismatches:
        judge_leaks(observation, verdict, "leak")


def judge_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    with verdict.aside():
        _check_program(call, observation["program"], verdict, all_checkers())
    judge_leaks(observation, verdict, "leak")


def judge_checkpoints(call: Call, observation: Observation, verdict: Verdict) -> None:
    _check_program(call, observation["program"], verdict, checkers_without_the_trace())


def judge_cycle(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: CycleObservation = observation["cycle"]
    check_segment_mode(call, seen.segment_kinds, verdict)
    settings, cycle, numbers = settings_of(call), cycle_of(call), np.arange(1, call["rounds"] + 1)
    kept = numbers * sum(block.size for block in cycle.kept)
    bound = np.array([rounds.cycle_bound(settings, cycle, number) for number in numbers])
    stranded = [rounds.stranded(settings, cycle, *each) for each in enumerate(seen.free_blocks, 1)]
    facts = {
        "stranded": Interval.between(kept, kept, bound + stranded),
        "no_reuse": Interval.between(kept, kept, numbers * rounds.cycle_footprint(settings, cycle)),
    }
    verdict.within(
        "reserved", seen.reserved, Interval.between(kept, kept, bound), facts, unit="rounds", in_bytes=True
    )


def judge_release(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: ReleaseObservation = observation["release"]
    check_segment_mode(call, seen.segment_kinds, verdict)
    # What happens once, or now and then, does not count.
    fds = median_low(max(holding) - before for before, *holding in seen.fd_counts[rounds.WARM_UP :])
    if fds > 0:
        report_problem(FdsHeld(count=fds, at_most_one_per_chunk=fds <= _most_live_chunks(call)), verdict)
    else:
        verdict.count(1, "checks")
    if not seen.returned:
        with verdict.aside():
            report_problem(CacheNotReturned(), verdict)
    judge_leaks(observation, verdict, "leak")


def _most_live_chunks(call: Call) -> int:
    model, most = Model(), 0
    for step in steps_of(call):
        step.take(model)
        most = max(most, sum(rounds.most_chunks(block.size) for block in model.blocks.values()))
    return most


def _prove_backend(call: Call, backend: str, segment_kinds: list[bool], verdict: Verdict) -> None:
    if (got := backend.replace("hip", "cuda")) != (expected := call.get("backend", "native")):
        with verdict.aside():
            report_problem(WrongBackend(got=got, expected=expected), verdict)
    if "backend" in call:
        verdict.cover("async backend")
    else:
        check_segment_mode(call, segment_kinds, verdict)


def _check_copies(call: Call, seen: TransfersObservation, verdict: Verdict) -> None:
    _prove_backend(call, seen.backend, seen.segment_kinds, verdict)
    model, last_read = Buffers(), 0
    for last_read, buffer, right in right_readings(
        step.take(model) for step in TransferStep.parse(call["steps"])
    ):
        got = seen.readings[last_read]
        at = int(np.argmax(got != right))
        if got[at] != right[at]:
            problem = WrongByte(
                step=last_read, buffer=buffer, index=at, got=int(got[at]), expected=int(right[at])
            )
            return report_problem(problem, verdict)
        verdict.count(1, "checks")
    verdict.count(last_read, "steps")  # nothing looks at those after the last read
    if seen.left_allocated or seen.left_reserved:
        with verdict.aside():
            report_problem(MemoryLeft(allocated=seen.left_allocated, reserved=seen.left_reserved), verdict)
    return None


def judge_transfers(call: Call, observation: Observation, verdict: Verdict) -> None:
    _check_copies(call, observation["transfers"], verdict)
    if not verdict.mismatches:
        judge_leaks(observation, verdict, "leak")


def judge_transfer_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    with verdict.aside():
        _check_copies(call, observation["transfers"], verdict)
    judge_leaks(observation, verdict, "leak")


def judge_peer(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: dict[int, PeerObservation] = observation["steps"]
    model, findings, expandable = Model(), Findings(), call["settings"]["expandable_segments"]
    for number, step in enumerate(steps_of(call), 1):
        if block := step.take(model).passed_through_peer:
            check_segment_mode(call, seen[number].view.segment_kinds, verdict)
            findings.problems += [
                (number, each) for each in check_pass_through(block, seen[number], expandable)
            ]
            findings.steps_checked += 1
    report_findings(findings, call, verdict)


def judge_workload(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: WorkloadObservation = observation["workload"]
    model, findings = Workload(), Findings(steps_checked=len(seen.steps))
    for number, (step, after) in enumerate(
        zip(WorkloadStep.parse(call["steps"]), seen.steps, strict=False), 1
    ):
        findings.problems += [(number, each) for each in check_step(step.take(model), step.neutral, after)]
        findings.facts[number] = {"op": step.op}
    if seen.left:
        findings.problems += [(len(seen.steps) + 1, problem) for problem in check_cleanup(model, seen.left)]
    report_findings(findings, call, verdict)
    verdict.cover("workloads")


def judge_experiments(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: list[Readings] = observation["readings"]
    model, findings = setup_of(call), Findings(steps_checked=len(seen))
    for number, (step, found) in enumerate(zip(Experiment.parse(call["steps"]), seen, strict=False), 1):
        expected = step.take(model)
        findings.problems += [(number, each) for each in check_readings(expected | AFTER_EACH, found)]
        findings.facts[number] = {"op": step.op, **option_facts({"settings": vars(model.settings)})}
        findings.goals_reached[step.op] += 1
        for name, reading in expected.items():
            if isinstance(reading, Unspecified) and name in found:
                verdict.record(reading.description, str(found[name]))
        verdict.cover(*step.needs())
    report_findings(findings, call, verdict)
    cover_settings(call, verdict)


def judge_churn(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: ChurnObservation = observation["churn"]
    _prove_backend(call, seen.backend, seen.segment_kinds, verdict)
    live, allocated = seen.live, seen.allocated
    verdict.expect("statistics", allocated >= live, f"{live} bytes are live, and {allocated} are counted")
    if "history" in call:
        last = [
            [action, size] for size in (16, 24) for action in ("alloc", "free_requested", "free_completed")
        ]
        right = {"entries": call["history"], "last": last}
        verdict.equal("history", seen.history, right, context="a history that has overflowed")
    if "backend" in call:
        context = "requests beyond the memory limit, within it, beyond it and without it"
        verdict.equal("cap", seen.granted, [False, True, False, True], context=context)
    twice = first_overlap(seen.events)
    verdict.expect("overlap", not twice, " and ".join(map(show, twice or ())) + " were live at once")
    numbers = np.arange(1, call["threads"] * call["requests"] + 1)
    verdict.within(
        "ends", observation["ends"], Interval.exactly(np.outer(numbers, [1, -1]).ravel()), unit=None
    )
    verdict.equal("untiled", seen.untiled, 0, context="segments that their blocks do not fill")
    verdict.equal("left", seen.left, [0, 0], context="bytes allocated and reserved at the end")
    verdict.count(len(seen.events), "concurrent steps")


def judge_streams(call: Call, observation: Observation, verdict: Verdict) -> None:
    cards = round(4 * observation["cards for each stream"]) / 4
    verdict.record("address space for a small and a large block on a new stream", f"{cards:g} cards")
    verdict.count(1, "checks")


def judge_first_use(call: Call, observation: Observation, verdict: Verdict) -> None:
    verdict.equal("contents", observation["word"], call["word"], at=("word",))
    verdict.equal("exit", observation["exit status"], 0, at=("exit status",))


def judge_stream_after_capture(call: Call, observation: Observation, verdict: Verdict) -> None:
    if error := observation["stream error"]:
        report_problem(StreamUnusable(error=error), verdict)
    else:
        verdict.count(1, "checks")


def judge_snapshot(call: Call, observation: Observation, verdict: Verdict) -> None:
    if lost := observation["lost"]:
        report_problem(ReferencesLost(count=lost), verdict)
    else:
        verdict.count(1, "checks")
