"""How a replay is validated, shown, checked, shrunk and written as a script."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from gpucts.engine.health import NotEnoughMemory
from gpucts.figures import Figure
from gpucts.host import Call, Observation
from gpucts.listing import Listing
from gpucts.subsystem import Array, Property
from gpucts.util.text import counted, sized
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import WorkerSpec
from gpucts_cases.allocator.calls import environment_of
from gpucts_cases.allocator.facts import option_facts
from gpucts_cases.kits.segments import SETTINGS, begin_script, check_segment_mode, environment_for, worker_for
from gpucts_cases.kits.shapes import Positive, Whole, one_of, require, shape, without
from gpucts_cases.kits.steps.bundle import helpers_for
from gpucts_reference.allocator import rounder_sizes
from gpucts_reference.allocator.problems.replays import ReplayProblem
from gpucts_reference.allocator.replays import (
    ALLOCATE,
    DROP_POOL,
    EMPTY_CACHE,
    FREE,
    FREE_RECORDED,
    OP_NAMES,
    PIN,
    RESET_PEAKS,
    UNPIN,
    ReplayObservation,
)

_WORKER = "gpucts_cases.allocator.worker.replay"
_SHOWN_EVENTS, _EVENTS_IN_A_SCRIPT = 20, 200
_EVENTS_IN_A_TIMEOUT = 200_000
_OPS_ON_BLOCKS = (ALLOCATE, FREE, FREE_RECORDED, PIN, UNPIN)
_Events = NDArray[np.int64]


def _check_events(call: Call) -> None:
    events = call["events"]
    require(events.dtype == np.int64 and events.shape[1:] == (5,), "events must be rows of five int64")
    require(len(events) and events.min() >= 0, "there must be events, and no number in them may be negative")
    require(events[:, 0].max() < len(OP_NAMES), f"an event's op must be below {len(OP_NAMES)}")
    require(events[events[:, 0] == ALLOCATE, 2].all(), "a request must have a size")


def memory_needed(call: Call) -> int:
    """Returns the most bytes that are live at once. No allocator can do with less."""
    ops, sizes = call["events"][:, 0], call["events"][:, 2].astype(np.float64)
    live = np.cumsum(sizes * (ops == ALLOCATE) - sizes * np.isin(ops, (FREE, FREE_RECORDED)))
    return int(live.max())


def does_not_fit(call: Call, needed: int, ending: str) -> str:
    part = f"the job's GPU {call['gpu']}" if "gpu" in call else "the job"
    reason = f"it does not fit: {part} needs at least {sized(needed)} of GPU memory, and {ending}"
    if recorded := call.get("recorded_peak"):
        reason += f". Where it was recorded, it reserved {sized(recorded)}"
    return reason


def _worker(call: Call) -> WorkerSpec:
    """A pattern shares the workers of other cases. A trace gets a new one, as its job did."""
    spec = worker_for(call, ())
    if "rounds" in call:
        return replace(spec, memory=4 * memory_needed(call))
    return replace(
        spec,
        environment={**spec.environment, **environment_for(environment_of(call))},
        before_import="backend" in call,
        fresh=True,
        memory=memory_needed(call),
        patience=1 + len(call["events"]) / _EVENTS_IN_A_TIMEOUT,
    )


def _shown(op: int, block: int, size: int, stream: int, pool: int) -> str:
    fields = {"block": block} if op in _OPS_ON_BLOCKS else {}
    if op in (ALLOCATE, PIN, DROP_POOL):
        fields |= {
            name: value for name, value in (("size", size), ("stream", stream), ("pool", pool)) if value
        }
    return f"{OP_NAMES[op]} {', '.join(f'{name} {value}' for name, value in fields.items())}".rstrip()


def _describe(call: Call) -> str:
    events = call["events"]
    title = f"allocator, a replay of {counted(len(events), 'event')}"
    if "gpu" in call:
        title += f" of the job's GPU {call['gpu']}"
    if "rounds" in call:
        title += f", {call['rounds']} times,"
    lines = [f"{number}. {_shown(*row)}" for number, row in enumerate(events[:_SHOWN_EVENTS].tolist(), 1)]
    if len(events) > _SHOWN_EVENTS:
        lines.append(f"and {len(events) - _SHOWN_EVENTS:,} more")
    return "\n".join([f"{title} with {environment_of(call)}", *lines])


def _judge(call: Call, observation: Observation, verdict: Verdict) -> None:
    seen: ReplayObservation = observation["replay"]
    if problem := seen.problem:
        event = min(seen.events_done, len(call["events"]))
        message = f"by event {event}: {problem.sentence()}"
        verdict.count(
            verdict.fail(Mismatch(problem.quantity, message, ("events", event), problem=problem)), "checks"
        )
        return
    if seen.needs_over:
        ending = f"ran out at event {seen.events_done:,} of {len(call['events']):,}"
        raise NotEnoughMemory(does_not_fit(call, max(seen.needs_over, memory_needed(call)), ending))
    if "backend" in call:
        verdict.cover("async backend")
    else:
        check_segment_mode(call, seen.segment_kinds, verdict)
    verdict.count(seen.events_done, "replayed events")
    for name, figure in _figures_of_pattern(seen) if "rounds" in call else _figures_of_trace(call, seen):
        verdict.cost(name, figure)


def _figures_of_pattern(seen: ReplayObservation) -> Iterator[tuple[str, Figure]]:
    count = partial(Figure, "count")
    yield "peak reserved over peak live", count(seen.peak_reserved / max(1, seen.peak_live), "times")
    if None not in (calls := [each.driver_calls for each in seen.rounds]):
        yield "driver calls in all", count(sum(filter(None, calls)), "calls")
        yield "driver calls in the steady state", count(sum(filter(None, calls[2:])), "calls")
    yield "pinned blocks", count(sum(each.new_pinned_blocks for each in seen.rounds), "blocks")
    if seen.limited_round:
        yield "retries under a memory limit", count(seen.limited_round.retries, "retries")
        yield "OOMs under a memory limit", count(seen.refused_requests, "requests")


def _figures_of_trace(call: Call, seen: ReplayObservation) -> Iterator[tuple[str, Figure]]:
    where = f" on GPU {call['gpu']}" if "gpu" in call else ""
    in_bytes = partial(Figure, "count", unit="bytes", basis=call.get("digest", ""))
    reserved = in_bytes(seen.peak_reserved)
    if (retries := seen.rounds[0].retries) and "per_process_memory_fraction" not in call["settings"]:
        reason = f"the GPU was full, so the allocator emptied its cache {counted(retries, 'time')}"
        reserved = in_bytes(seen.peak_reserved, too_noisy=reason)
    yield f"peak reserved{where}", reserved
    yield f"peak allocated{where}", in_bytes(seen.peak_allocated)
    if call.get("recorded_peak"):
        yield f"peak reserved by the job itself{where}", in_bytes(call["recorded_peak"])


def _simpler_events(events: _Events, mismatch: Mismatch) -> Iterator[_Events]:
    on_blocks = np.isin(events[:, 0], _OPS_ON_BLOCKS)
    if isinstance(mismatch.problem, ReplayProblem) and mismatch.problem.blocks:
        yield events[~on_blocks | np.isin(events[:, 1], mismatch.problem.blocks)]
    match mismatch.at:
        case ("events", int(last)):
            yield events[:last]
    # A block's request and its free go together.
    blocks = np.unique(events[on_blocks, 1])
    for parts in (2**power for power in range(1, len(blocks).bit_length() + 1)):
        for left_out in np.array_split(blocks, min(parts, len(blocks)))[::-1]:
            yield events[~(on_blocks & np.isin(events[:, 1], left_out))]
    for op in EMPTY_CACHE, RESET_PEAKS, DROP_POOL:
        yield events[events[:, 0] != op]
    yield events[: len(events) // 2]
    yield events[:-1]


def _plainer_events(events: _Events) -> Iterator[_Events]:
    for column in 4, 3:  # the default pool, and the default stream
        yield np.where(np.arange(5) == column, 0, events)
    yield np.where((np.arange(5) == 0) & (events == FREE_RECORDED), FREE, events)
    for size in np.unique(events[:, 2])[::-1][:_SHOWN_EVENTS].tolist():
        for smaller in rounder_sizes(size):
            yield np.where((np.arange(5) == 2) & (events == size), smaller, events)


def _simpler(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    events: _Events = call["events"]
    if "limit" in call:
        yield without(call, "limit")
    for fewer in _simpler_events(events, mismatch):
        if 0 < len(fewer) < len(events):
            yield call | {"events": fewer}
    yield from (call | {"events": other} for other in _plainer_events(events) if (other != events).any())


def _write_script(listing: Listing) -> None:
    call, events = listing.call, listing.call["events"]
    begin_script(listing, environment_of(call))
    if len(events) > _EVENTS_IN_A_SCRIPT:
        lines = [f"events = {listing.tensor(events, 'int64', 'cpu')}"]
    else:
        rows = (f"    [{OP_NAMES[op].upper()}, {str(rest)[1:]}," for op, *rest in events.tolist())
        lines = ["events = torch.tensor([  # op, block, size, stream, pool", *rows, "])"]
    lines.append(f"seen = Replay(events).run(rounds={call.get('rounds', 1)}, limit={call.get('limit')})")
    problem = listing.mismatch.problem
    if problem and not isinstance(problem, ReplayProblem):
        lines = [*problem.assertion()]
    else:
        lines.append("assert not seen.problem, seen.problem.sentence()")
    listing.add(*helpers_for("\n".join(lines), _WORKER), "", "", *lines)


_KEYS: dict[str, Any] = {
    "events": Array,
    "backend?": one_of(["cudaMallocAsync"]),
    "rounds?": Annotated[int, Meta(ge=1, le=100)],
    "limit?": Positive,
    "gpu?": Whole,
    "digest?": str,
    "recorded_peak?": Whole,
}
REPLAY = Property(
    "replay",
    f"{_WORKER}:replay",
    _judge,
    _describe,
    _simpler,
    lambda call: option_facts(call) | {"async_backend": "backend" in call},
    _worker,
    stateful=True,
    shape=shape(SETTINGS | _KEYS, _check_events),
    script=_write_script,
    shrink_draws=False,
)
