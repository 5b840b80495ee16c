"""Simpler calls of each kind."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.allocator.facts import Tracker
from gpucts_cases.kits.segments import rounder_sizes
from gpucts_cases.kits.sequences import distinct, shorter, simpler_steps, with_plain_value
from gpucts_reference.allocator import checkpoints, first_objection
from gpucts_reference.allocator.transfers import possible_steps

_PLAIN = {"pool": None, "extra": 0, "recorded": False, "stream": 0, "thread": 0, "raw": False, "reset": False}
_PLAIN |= {"host": False, "orderly": False, "current": 0, "replaying": False}


def _plainer(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    plain = _PLAIN | {"stream": 1} if fields.get("op") == "capture" else _PLAIN
    yield from with_plain_value(
        fields,
        {"thread": 0, "current": 0, "no_split": False} if fields.get("op", "").endswith("_pool") else plain,
    )
    yield from (fields | {"size": size} for size in rounder_sizes(fields.get("size", 0)))


def _fewer_options(call: Call) -> Iterator[Call]:
    for name in sorted(call["settings"].keys() - {"expandable_segments"}):
        yield call | {"settings": {key: value for key, value in call["settings"].items() if key != name}}


def simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from with_plain_value(call, {"exit": False, "crowded": False, "other_card": False})
    for steps in simpler_steps(call, mismatch, _plainer):
        if not first_objection(steps, call.get("exit", False)):
            yield call | {"steps": steps}
    yield from _fewer_options(call)


def simpler_repeats(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """None that could leak by a known defect instead."""
    return (less for less in simpler_sequences(call, mismatch) if not Tracker(less).risks())


def simpler_cycles(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from shorter("cycle", _plainer)(call, mismatch)
    yield from _fewer_options(call)


def simpler_transfers(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    plain = {"late": False, "slow": 0, "graph": False, "stream": 0, "wait": "wait_stream", "home": "card"}
    plain["thread"] = 0
    candidates = map(possible_steps, simpler_steps(call, mismatch, partial(with_plain_value, plain=plain)))
    return (call | {"steps": steps} for steps in distinct(candidates, call["steps"]))


def simpler_checkpoints(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    candidates = map(checkpoints.possible_steps, simpler_steps(call, mismatch, _plainer))
    yield from (call | {"steps": steps} for steps in distinct(candidates, call["steps"]))
    yield from _fewer_options(call)


def simpler_churns(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    least = {"threads": 1, "requests": call.get("history", 1), "live": 1}
    return (call | {key: call[key] // 2} for key in least if call[key] // 2 >= least[key])


simpler_first_uses = shorter("functions", lambda name: ())
simpler_releases = shorter("sizes", rounder_sizes)
simpler_peer_calls = shorter("blocks", _plainer)
