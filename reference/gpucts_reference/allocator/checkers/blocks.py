"""Each live block lies where it should and holds what was written, and none is reused too early."""

from collections.abc import Iterator
from dataclasses import replace

from gpucts_reference.allocator import QUANTUM, Settings
from gpucts_reference.allocator.contents import checksum, right_sample, right_stretches, word
from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.model import Block, QueuedWork
from gpucts_reference.allocator.observation import Contents, Segment
from gpucts_reference.allocator.problems.blocks import (
    BlockNotLive,
    FreedBeforeWorkEnded,
    FreedDuringCapture,
    FreedUnderQueuedWork,
    GraphLostMemory,
    QueuedWorkReadWrongData,
    ResizedInFailure,
    ShapeBeyondStorage,
    WrongBlockSize,
    WrongChecksum,
    WrongCopy,
    WrongDeleterCalls,
    WrongSample,
    WrongSegment,
)
from gpucts_reference.allocator.problems.process import NotObserved
from gpucts_reference.allocator.spans import covers
from gpucts_reference.problems import Problem


def placement(history: History) -> Iterator[Problem]:
    homes = {address: (size, segment) for address, size, segment in history.live_blocks()}
    for name, block in history.model.blocks.items():
        if block.address not in homes:
            yield BlockNotLive(block=name, address=block.address)
            continue
        size, segment = homes.pop(block.address)
        expected = {"stream": block.stream, "pool": block.pool}
        if block in history.effects.allocated:  # only now, since the settings may change later
            expected["large"] = history.settings.is_large(block.size)
            if size not in (allowed := _allowed_sizes(history, block, segment)) or block.address % QUANTUM:
                yield WrongBlockSize(
                    block=name,
                    span=block.span,
                    got=size,
                    allowed=allowed,
                    misreading=_misreading(history, block, segment, size),
                )
        for attribute, value in expected.items():
            if (got := getattr(segment, attribute)) != value:
                yield WrongSegment(block=name, attribute=attribute, got=got, expected=value)
    for name, graph in history.model.graphs.items():
        in_pool = [each.span for each in history.segments if each.pool == graph.pool]
        for lost in (block for block in graph.writes if not covers(in_pool, block.span)):
            yield GraphLostMemory(
                graph=name, pool=graph.pool, place=history.place(lost.address), size=lost.size
            )


def _misreading(history: History, block: Block, segment: Segment, size: int) -> str:
    """The known way of reading roundup_power2_divisions wrongly that would give this size, if any."""
    for name, settings in history.settings.misreadings(block.size).items():
        if size in _allowed_sizes(history, block, segment, settings) and not block.address % QUANTUM:
            return name
    return ""


def _allowed_sizes(
    history: History, block: Block, segment: Segment, settings: Settings | None = None
) -> range:
    sizes = replace(settings or history.settings, expandable_segments=segment.expandable).block_sizes(
        block.size
    )
    if segment.pool in history.model.no_split_pools:
        return range(sizes.start if segment.expandable else segment.size, segment.size + 1)
    return sizes


def contents(history: History) -> Iterator[Problem]:
    effects, seen = history.effects, history.seen
    cannot_wait = effects.queued or history.model.capture or seen.ending.stopped
    if seen.contents:
        yield from _all_blocks(history, seen.contents)
    elif history.reads_contents and history.previous and not (cannot_wait or effects.ends_program):
        yield NotObserved(what="the blocks' contents")
    if copied := effects.copied:
        if seen.results.copy is None:
            yield NotObserved(what="the block's copy")
        elif history.reads_contents and copied.pattern is not None:
            got, expected = seen.results.copy, right_stretches(copied.size, copied.pattern)
            if got != expected:
                yield WrongCopy(block=copied.name, pattern=copied.pattern, got=got, expected=expected)


def ownership(history: History) -> Iterator[Problem]:
    """A failed resize leaves the tensor as it was, and foreign memory goes back once, at the right time."""
    effects, results = history.effects, history.seen.results
    if (block := effects.failed_to_resize) and results.sizes != (block.size, block.size):
        keeps = results.sizes is not None and results.sizes[1] == block.size
        yield (ShapeBeyondStorage if keeps else ResizedInFailure)(size=block.size, got=results.sizes)
    if effects.imports_foreign_memory and results.deleter_calls != [0, 1]:
        yield WrongDeleterCalls(got=results.deleter_calls)


def _all_blocks(history: History, found: Contents) -> Iterator[Problem]:
    tables = (
        (False, history.model.blocks, found.checksums),
        (True, history.model.pinned, found.pinned_checksums),
    )
    for pinned, blocks, checksums in tables:
        for name, block in blocks.items():
            if block.pattern is None:
                continue
            if checksums[name] != (expected := checksum(block.size, block.pattern)):
                yield WrongChecksum(block=name, pinned=pinned, got=checksums[name], expected=expected)
            if not pinned and (sample := found.samples.get(name)):
                for field, right in vars(right_sample(block.size, block.pattern, sample.index)).items():
                    if (got := getattr(sample, field)) != right:
                        yield WrongSample(
                            block=name, read_by=field, index=sample.index, got=got, expected=right
                        )


class QueuedWorkIsSafe:
    """A freed block stays out of use until the streams that were recorded on it are done with it."""

    def __init__(self) -> None:
        self._queued: list[QueuedWork] = []
        self._in_capture: list[Block] = []
        """Freed in the open capture, and recorded on one of its streams."""

    def __call__(self, history: History) -> Iterator[Problem]:
        pending, capture = history.ledger.pending_frees, history.model.capture
        if work := history.effects.queued:
            self._queued.append(work)
            if work.kind == "checksum" and work.block.recorded and work.block.address not in pending:
                yield FreedUnderQueuedWork(place=history.place(work.block.address), size=work.block.size)
        freed = [*self._in_capture, *history.effects.freed]
        if not history.settings.graph_capture_record_stream_reuse:  # an experiment checks that option's rule
            self._in_capture = [block for block in freed if capture and block.recorded & {*capture.streams}]
        for block in [block for block in self._in_capture if block.address not in pending]:
            self._in_capture.remove(block)
            yield FreedDuringCapture(place=history.place(block.address), size=block.size)
        if history.seen.queued is not None:
            yield from self._after_the_wait(history)

    def _after_the_wait(self, history: History) -> Iterator[Problem]:
        queued, self._queued = self._queued, []
        for index, (work, found) in enumerate(
            zip(queued, history.seen.queued or (), strict=True), -len(queued)
        ):
            block = work.block
            on_another_stream = work.kind == "checksum" and work.stream != block.stream
            completed = ("free_completed", block.address, block.size) in history.trace
            if on_another_stream and completed and found.busy_at_end and not history.effects.waits_first:
                yield FreedBeforeWorkEnded(place=history.place(block.address), size=block.size, reading=index)
            if history.reads_contents and work.kind != "download" and block.pattern is not None:
                if work.kind == "checksum":
                    expected = checksum(block.size, block.pattern)
                else:
                    expected = word(block.pattern, block.size // 8 - 1)
                if found.checksum != expected:
                    yield QueuedWorkReadWrongData(
                        block_made_in=block.made_in, reading=index, expected=expected
                    )
