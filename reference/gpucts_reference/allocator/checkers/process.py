"""Each step ends as it should, leaves the rest of the process alone, and obeys the settings."""

from collections.abc import Iterator

from gpucts_reference.allocator import SMALL_CHUNK
from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.observation import GROWS
from gpucts_reference.allocator.problems.memory import LimitReadsWrong
from gpucts_reference.allocator.problems.process import (
    ForkedChildFailed,
    InternalAssert,
    NotObserved,
    PluggableAllocatorMisused,
    PluggableFreeUnderWork,
    SideEffect,
    StillCapturing,
    WrongKindOfSegment,
    WrongOomObserverCalls,
    WrongOption,
    WrongOutcome,
)
from gpucts_reference.allocator.spans import overlap
from gpucts_reference.problems import Problem


def outcome(history: History) -> Iterator[Problem]:
    """Whether an OOM error was justified is for another checker to say."""
    now, seen = history.now, history.seen
    expected = "skipped" if now.skipped else "capture failed" if now.effects.capture_failure else "done"
    allowed = {expected, "out of memory", "refused"}
    if now.may_ruin_capture:
        allowed.add("capture failed")
    if history.outcome == "still capturing":
        yield StillCapturing()
    elif history.outcome not in allowed:
        yield WrongOutcome(got=history.outcome, expected=expected)
    yield from (SideEffect(on=kind) for kind in seen.side_effects)
    yield from (PluggableAllocatorMisused(error=error) for error in seen.pluggable_allocator_errors)
    if seen.pluggable_frees_under_work:
        yield PluggableFreeUnderWork()
    if seen.ending.internal_assert:
        yield InternalAssert(injected=history.outcome == "refused", error=seen.ending.internal_assert)
    if now.effects.forks:
        if seen.results.child_status is None:
            yield NotObserved(what="the child's exit status")
        elif seen.results.child_status == "a hang":
            yield ForkedChildFailed(status=0, hung=True)
        elif seen.results.child_status:
            yield ForkedChildFailed(status=seen.results.child_status, hung=False)
    if seen.oom_observer_calls != (ooms := len(history.spans_of(("oom",)))):
        yield WrongOomObserverCalls(got=seen.oom_observer_calls, expected=ooms)


def settings(history: History) -> Iterator[Problem]:
    model, seen, named = history.model, history.seen, history.effects.options
    if model.limit and seen.limit is not None and abs(seen.limit - model.limit) > SMALL_CHUNK:
        yield LimitReadsWrong(got=seen.limit, expected=model.limit)
    if named is not None:
        if seen.options is None:
            yield NotObserved(what="the allocator's options")
        for name, got in (seen.options or {}).items():
            expected = getattr(history.requested_settings, name)
            if got != expected and not (isinstance(expected, str) and got):  # a list shows in the sizes
                reset = got is None and name not in named
                yield WrongOption(name=name, got=got, expected=expected, reset_by_another=reset)
    for grown in history.spans_of(GROWS):
        for segment in (each for each in history.segments if overlap(each.span, grown)):
            expected = (
                history.settings.expandable_segments and model.pool_kinds.get(segment.pool) != "pluggable"
            )
            if segment.expandable != expected:
                yield WrongKindOfSegment(
                    place=history.place(max(grown[0], segment.address)),
                    expandable_expected=expected,
                    in_private_pool=segment.pool is not None,
                )
