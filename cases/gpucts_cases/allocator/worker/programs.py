"""What a worker does with a program of allocator steps: one observed pass, and then perhaps a leak check."""

from contextlib import closing

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps.graphs import BeginCapture, Capture
from gpucts_cases.allocator.steps.pools import NewPool
from gpucts_cases.allocator.steps.process import Configure
from gpucts_cases.allocator.worker.sequence import SequenceExecutor
from gpucts_cases.allocator.worker.snapshots import current_options
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up
from gpucts_cases.kits.worker.remote import Remote
from gpucts_reference.allocator.observation import GROWS, ProgramObservation


class _FollowedUp(SequenceExecutor):
    counters = "resources_in_use(whole_gpus=True)"


def run_once(call: Call, host: Host) -> Observation:
    if call.get("exit"):
        return {"program": _run_and_exit(call, host), "leaks": {}}
    return {"program": _observe(SequenceExecutor(call, host)), "leaks": {}}


def run_and_follow_up(call: Call, host: Host) -> Observation:
    """The driver may lose what torch has given back. The leak rule is applied to what has risen."""
    if call.get("exit") or call.get("crowded"):
        return run_once(call, host)
    executor = _FollowedUp(call, host)
    before = dict(executor.read_counters())
    program, leaks = _observe(executor), {}
    if not host.retired:
        if _may_fail_in_a_pool(executor, program):
            del before[ADDRESS_SPACE]
        events = (event for seen in (program.start, *program.steps) for event in seen.snapshot.trace)
        taken = sum(size for action, _, size in events if action in GROWS)
        host.retire()  # unless all goes well
        leaks = follow_up(executor, before, taken, executor.call, host)
        executor.close()
        host.retired = bool(leaks)
    return {"program": program, "leaks": leaks}


def run_repeatedly(call: Call, host: Host) -> Observation:
    """What torch itself knows to be left is for the observed pass to report."""
    with closing(SequenceExecutor(call, host)) as executor:
        program = _observe(executor)
        return {
            "program": program,
            "leaks": {} if host.retired else find_leaks(executor, executor.call, host),
        }


def _observe(executor: SequenceExecutor) -> ProgramObservation:
    """Retires the worker, unless the program has left it as it found it."""
    host = executor.host
    host.retire()
    options = current_options() if any(isinstance(step, Configure) for step in executor.steps) else None
    program = executor.observe_program()
    if program.cleanup:
        failures = [step.failure if isinstance(step, Capture) else None for step in executor.steps]
        outcomes = (seen.ending.outcome for seen in (*program.steps, program.cleanup))
        had_invalid_capture = any(
            outcome == "capture failed" and failure != "exception"
            for outcome, failure in zip(outcomes, [*failures, None], strict=True)
        )
        # See the known defect dropped-pool-still-lends.
        has_stale_pool = "dropped lenders" in host.cannot and any(
            isinstance(step, NewPool) and step.kind == "use_on_oom" for step in executor.steps
        )
        changed = options is not None and current_options() != options
        host.retired = bool(
            program.cleanup.snapshot.segments or had_invalid_capture or has_stale_pool or changed
        )
    side_effects = {effect for seen in program.steps for effect in seen.side_effects}
    executor.call = executor.call | {"checked side effects": sorted(side_effects)}
    return program


def _run_and_exit(call: Call, host: Host) -> ProgramObservation:
    """Another process takes the steps, and then ends as a script does, with everything still alive."""
    host.retire()  # unless all goes well
    other = Remote(host, SequenceExecutor, call)
    program: ProgramObservation = other.observe_program()
    if not any(seen.ending.stopped for seen in program.steps):
        program.exit_status = int(str(other.exit()))
    other.kill()
    host.retired = False
    return program


def _may_fail_in_a_pool(executor: SequenceExecutor, program: ProgramObservation) -> bool:
    """See the known defect failed-request-keeps-address-space."""
    pooled = any(
        step.pool_name is not None or isinstance(step, Capture | BeginCapture) for step in executor.steps
    )
    return pooled and any(seen.ending.outcome in ("out of memory", "refused") for seen in program.steps)
