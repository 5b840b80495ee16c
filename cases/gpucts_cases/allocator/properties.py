"""How each kind of call is judged, shown and shrunk."""

from collections.abc import Iterator
from typing import Any

from gpucts.host import Call, Observation
from gpucts.regions import Facts
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import WorkerSpec
from gpucts_cases.allocator.judging import (
    fewer_options,
    needs_the_card,
    prove_settings,
    report,
    report_audit,
    rounder_sizes,
    settings_of,
    show_fields,
    show_steps,
    simpler_lists,
    simpler_steps,
    worker_for,
)
from gpucts_reference import allocator_rounds as rounds
from gpucts_reference.allocator import MIB, SMALL_CHUNK, Model, round_up
from gpucts_reference.allocator_audit import Audit
from gpucts_reference.allocator_books import READ_WRITE
from gpucts_reference.allocator_contents import right_stretches
from gpucts_reference.interval import Interval

_PLAIN = {"pool": None, "extra": 0, "recorded": False, "stream": 0}


def _plainer(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    plain = _PLAIN | {"stream": 1} if fields.get("op") == "capture" else _PLAIN
    if fields.get("op") != "drop_pool":
        yield from (fields | {key: value} for key, value in plain.items() if fields.get(key, value) != value)
    yield from (fields | {"size": size} for size in rounder_sizes(fields.get("size", 0)))


def _option_facts(call: Call) -> dict[str, Any]:
    settings = settings_of(call)
    return {"expandable": settings.expandable_segments, "max_split_size_mb": settings.max_split_size_mb}


# A sequence of steps


def _judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    report_audit(Audit(settings_of(call), call["steps"], observation), observation, verdict)


def _simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from (call | {"steps": steps} for steps in simpler_steps(call, mismatch, _plainer))
    yield from fewer_options(call)


def _sequence_facts(call: Call) -> Facts:
    model, pools, outlived = Model(), [], False
    for step in call["steps"]:
        pools += [block.pool for block in model.apply(step).allocated]
        closed = {block.pool for block in model.blocks.values()} - {None, *model.open_pools()}
        outlived |= any(pools.count(pool) > 1 for pool in closed)
    invalid = any(step.get("failure") == "synchronize" for step in call["steps"])
    return _option_facts(call) | {"outlives_shared_pool": outlived, "invalid_capture": invalid}


def _sequence_worker(call: Call) -> WorkerSpec:
    model = Model()
    sizes = [block.size for step in call["steps"] for block in model.apply(step).allocated]
    return worker_for(call, exclusive=needs_the_card(call, sizes))


SEQUENCE = Property(
    "sequence",
    "gpucts_cases.allocator.player:play",
    _judge_sequence,
    lambda call: show_steps("allocator steps", call),
    _simpler_sequences,
    _sequence_facts,
    _sequence_worker,
    stateful=True,
)


# A cycle, repeated


def _judge_cycle(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    settings, cycle, count = settings_of(call), call["cycle"], call["rounds"]
    kept = [
        number * sum(each["size"] for each in cycle if each["span"] == "kept")
        for number in range(1, count + 1)
    ]
    bound = [rounds.cycle_bound(settings, cycle, number) for number in range(1, count + 1)]
    unshared = [number * rounds.cycle_footprint(settings, cycle) for number in range(1, count + 1)]
    facts = {"no_reuse": Interval.between(kept, kept, unshared)}
    verdict.within(
        "reserved", observation["reserved"], Interval.between(kept, kept, bound), facts, unit="rounds"
    )


def _describe_cycle(call: Call) -> str:
    def show(entry: dict[str, Any]) -> str:
        life = "keep it" if entry["span"] == "kept" else f"free it after {entry['span']} more"
        streams = f"on stream {entry['stream']}" + ", record the other" * entry["recorded"]
        return f"allocate {entry['size']} bytes {streams}, {life}"

    return "\n".join(
        [f"allocator, {call['rounds']} rounds with {settings_of(call)}", *map(show, call["cycle"])]
    )


def _simpler_cycles(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from (call | {"cycle": cycle} for cycle in simpler_lists(call["cycle"], _plainer) if cycle)
    yield from fewer_options(call)


def _cycle_facts(call: Call) -> Facts:
    settings = settings_of(call)
    large = [entry for entry in call["cycle"] if settings.is_large(entry["size"])]
    limit = (settings.max_split_size_mb or float("inf")) * MIB
    passing = [settings.rounded(entry["size"]) for entry in large if entry["span"] != "kept"]
    return _option_facts(call) | {
        "spans_max_split": rounds.cycle_footprint(settings, large) >= limit,
        "just_under_max_split": any(size < limit <= round_up(size, SMALL_CHUNK) for size in passing),
    }


CYCLE = Property(
    "cycle",
    "gpucts_cases.allocator.rounds:repeat_cycle",
    _judge_cycle,
    _describe_cycle,
    _simpler_cycles,
    _cycle_facts,
    lambda call: worker_for(
        call, needs_the_card(call, [entry["size"] for entry in call["cycle"]] * call["rounds"])
    ),
    stateful=True,
)


# Memory, given back round after round


def _judge_release(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    verdict.count(call["rounds"], "rounds")
    for problem in (*rounds.process_leaks(observation, "process"), *rounds.card_leaks(observation["card"])):
        report(problem, observation, verdict)
    fds = rounds.typical_rise(observation["process"], "fds", "holding")
    verdict.expect("fds", fds <= 0, f"the process holds {fds} more while its blocks are live")


RELEASE = Property(
    "release",
    "gpucts_cases.allocator.rounds:fill_and_release",
    _judge_release,
    lambda call: (
        f"allocator, {call['rounds']} rounds with {settings_of(call)}\n"
        f"allocate {call['sizes']}, free, empty_cache"
    ),
    lambda call, mismatch: (
        call | {"sizes": sizes} for sizes in simpler_lists(call["sizes"], rounder_sizes) if sizes
    ),
    _option_facts,
    lambda call: worker_for(call, exclusive=True),
)


# A second card


def _judge_peer(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    verdict.count(len(call["blocks"]), "steps")
    for place, (entry, seen) in enumerate(zip(call["blocks"], observation["blocks"], strict=True)):
        flags = [READ_WRITE] * 2 * call["settings"]["expandable_segments"]
        for key, right in ("access", flags), ("stretches", right_stretches(entry["size"], place + 1)):
            verdict.equal(key, seen[key], right, at=("blocks", place, key), context=f"block {place}")


PEER = Property(
    "peer",
    "gpucts_cases.allocator.neighbour:pass_through",
    _judge_peer,
    lambda call: "\n".join(
        [f"allocator, peer access with {settings_of(call)}", *map(show_fields, call["blocks"])]
    ),
    lambda call, mismatch: (
        call | {"blocks": blocks} for blocks in simpler_lists(call["blocks"], _plainer) if blocks
    ),
    _option_facts,
    worker_for,
    stateful=True,
)
