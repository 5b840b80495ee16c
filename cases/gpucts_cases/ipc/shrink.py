"""Simpler calls of each kind."""

from collections.abc import Iterator

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.ipc.calls import HABITS
from gpucts_cases.kits.sequences import distinct, simpler_steps
from gpucts_cases.kits.shrinking import shorter, with_plain_value
from gpucts_reference.allocator import rounder_sizes
from gpucts_reference.ipc import Step, possible_steps

_PLAIN = {
    "start": 0,
    "margin": 0,
    "tail": 0,
    "stride": 1,
    "dtype": "int64",
    "late_write": False,
    "elsewhere": False,
    "borrowed": False,
    "new_events": False,
    "kind": "plain",
    "times": 1,
    "company": 0,
    "empty_view": False,
    "layout": "rows",
}


def _fewer_words(words: int) -> list[int]:
    return [size // 8 for size in rounder_sizes(8 * words)]


def _plainer(step: Step) -> Iterator[Step]:
    yield from with_plain_value(step, _PLAIN)
    yield from (step | {"words": words} for words in _fewer_words(step.get("words", 0)))


def simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from (call | {habit: False} for habit in HABITS if call.get(habit))
    candidates = map(possible_steps, simpler_steps(call, mismatch, _plainer))
    yield from (call | {"steps": steps} for steps in distinct(candidates, call["steps"]))


simpler_rounds = shorter("words", _fewer_words)
