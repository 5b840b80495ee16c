"""The requests of three kinds of job. They never change with the run's seed, so that runs can be compared."""

from collections.abc import Callable
from itertools import count

import numpy as np

from gpucts.host import Call
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import MIB
from gpucts_reference.allocator.replays import ALLOCATE, FREE, FREE_RECORDED, PIN, UNPIN, Event

ROUNDS = 5
_WIDTH, _HEADS, _LAYERS, _VOCABULARY = 768, 12, 3, 8000
_COPY_STREAM = 1


class _Program:
    """The events of one round. What it never frees is allocated only in the first."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._numbers = count()

    def new(self, size: int, stream: int = 0) -> Event:
        self.events.append((ALLOCATE, next(self._numbers), size, stream, 0))
        return self.events[-1]

    def free(self, *blocks: Event, op: int = FREE) -> None:
        self.events += [(op, *block[1:]) for block in blocks]

    def load(self, *sizes: int) -> list[Event]:
        """Pins the tensors of a batch, and uploads them on a stream of their own."""
        pinned = [(PIN, next(self._numbers), size, _COPY_STREAM, 0) for size in sizes]
        self.events += pinned
        batch = [self.new(size, _COPY_STREAM) for size in sizes]
        self.free(*pinned, op=UNPIN)
        return batch


def _weight_sizes() -> list[int]:
    return [4 * _WIDTH * width for width in (3 * _WIDTH, _WIDTH, 4 * _WIDTH, 4 * _WIDTH, 1)]


def _forward(program: _Program, batch: int, length: int) -> list[Event]:
    """Returns what one transformer layer saves for the backward pass."""
    row, scores = 2 * batch * length * _WIDTH, 2 * batch * _HEADS * length * length
    saved = [program.new(8 * batch * length), program.new(row), program.new(3 * row)]
    before_softmax = program.new(scores)
    saved.append(program.new(scores))
    program.free(before_softmax)
    return [*saved, program.new(row), program.new(4 * row), program.new(4 * row), program.new(row)]


def _train(program: _Program, batch: int, length: int) -> list[Event]:
    """Takes a forward and a backward pass, and returns the gradients."""
    inputs = program.load(8 * batch * length, 8 * batch * length, batch * length)
    layers = [_forward(program, batch, length) for _ in range(_LAYERS)]
    logits = program.new(2 * batch * length * _VOCABULARY)
    upstream, gradients = program.new(logits[2]), list[Event]()
    program.free(logits)
    for saved in reversed(layers):
        for activation in reversed(saved):
            gradient = program.new(activation[2])
            program.free(upstream, activation)
            upstream = gradient
        gradients += map(program.new, _weight_sizes())
    program.free(upstream)
    program.free(*inputs, op=FREE_RECORDED)
    return gradients


def _add_weights(program: _Program) -> None:
    for size in _weight_sizes() * _LAYERS:
        program.new(size)


def _training(program: _Program) -> None:
    """One step of a transformer. The optimizer makes its state late, between the first step's gradients."""
    _add_weights(program)
    gradients = _train(program, batch=4, length=320)
    _add_weights(program)
    program.free(*[program.new(gradient[2]) for gradient in gradients], *gradients)


def _varying_lengths(program: _Program) -> None:
    """Steps whose batches have different lengths, so that few blocks fit a later request exactly."""
    _add_weights(program)
    for length in 208, 96, 296, 352:
        program.free(*_train(program, batch=4, length=length))


def _growing_cache(program: _Program) -> None:
    """Text generation, in which torch.cat replaces each layer's keys and values with longer ones."""
    _add_weights(program)
    per_token, cache = 2 * 16 * _WIDTH, list[Event]()
    prompt = program.load(8 * 16 * 160)
    for length in range(160, 801, 128):
        hidden = program.new(per_token)
        for _ in range(2 * _LAYERS):
            cache.append(program.new(per_token * length))
            if len(cache) > 2 * _LAYERS:
                program.free(cache.pop(0))
        program.free(hidden, program.new(2 * 16 * _VOCABULARY))
    program.free(*cache)
    program.free(*prompt, op=FREE_RECORDED)


PATTERNS: dict[str, tuple[Callable[[_Program], None], int]] = {
    "training": (_training, 425 * MIB),
    "varying_lengths": (_varying_lengths, 315 * MIB),
    "growing_cache": (_growing_cache, 279 * MIB),
}
"""Each with a memory limit, about a tenth above the least with which classic segments serve it."""


def pattern_call(name: str, mode: str) -> Call:
    plan, limit = PATTERNS[name]
    plan(program := _Program())
    events = np.array(program.events, np.int64)
    return {"settings": MODES[mode], "events": events, "rounds": ROUNDS, "limit": limit}
