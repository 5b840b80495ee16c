"""Pinned memory is reused, and a request pins no more than the next power of two."""

from collections import Counter
from collections.abc import Iterator

from gpucts_reference.allocator import size_class
from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.problems.memory import PinnedMemoryNotReused
from gpucts_reference.problems import Problem

_FOR_READING = 64
"""Bytes. item() takes a pinned word."""


class PinnedMemoryIsReused:
    def __init__(self) -> None:
        self._cached: Counter[int] = Counter()
        """By size class, the freed blocks that nothing can still be using."""

    def __call__(self, history: History) -> Iterator[Problem]:
        effects, now = history.effects, history.seen.pinned_statistics
        before = history.previous and history.previous.pinned_statistics
        if not now or not before:
            return
        _, _, grown, released = (new - old for new, old in zip(now.held, before.held, strict=True))
        if released or effects.resets:  # the cache may have been emptied
            self._cached.clear()
        allowed = None
        if block := effects.pinned:
            kind = size_class(block.size)
            allowed = 0 if self._cached[kind] and kind > _FOR_READING else kind
            self._cached[kind] = max(0, self._cached[kind] - 1)
        elif effects.prefetched and history.settings.rounds_pinned(size_class(effects.prefetched)):
            allowed = 2 * size_class(effects.prefetched)
        if allowed is not None and grown > allowed + _FOR_READING:
            behind = effects.behind_another_stream
            yield PinnedMemoryNotReused(
                got=grown, allowed=allowed + _FOR_READING, behind_another_stream=behind
            )
        block = effects.unpinned
        if (
            block
            and history.seen.queued is not None
            and history.settings.rounds_pinned(size_class(block.size))
        ):
            self._cached[size_class(block.size)] += 1
