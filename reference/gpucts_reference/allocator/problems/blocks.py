"""A block lies in the wrong place, holds the wrong bytes, or is freed at the wrong time."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_reference.allocator import QUANTUM
from gpucts_reference.allocator.observation import READ_WRITE
from gpucts_reference.allocator.problems import Place
from gpucts_reference.allocator.spans import Span, show
from gpucts_reference.problems import Problem


@dataclass(frozen=True, kw_only=True)
class BlockNotLive(Problem):
    quantity = "placement"
    block: int
    address: int

    def sentence(self) -> str:
        return f"block {self.block} at {self.address:#x} is not live in the snapshot"

    def assertion(self) -> Iterator[str]:
        yield f"got = block_at(blocks[{self.block}].data_ptr())"
        yield 'assert got.get("state") == "active_allocated", got'


@dataclass(frozen=True, kw_only=True)
class BlocksOverlap(Problem):
    quantity = "overlap"
    span: Span
    other: Span

    def sentence(self) -> str:
        return f"{show(self.span)} and {show(self.other)} are live at once"

    def assertion(self) -> Iterator[str]:
        yield "got = first_overlap((each.data_ptr(), len(each)) for each in blocks.values())"
        yield "assert not got, got"


@dataclass(frozen=True, kw_only=True)
class WrongBlockSize(Problem):
    """Or its address is not aligned."""

    quantity = "placement"
    block: int
    span: Span
    got: int
    allowed: range
    misreading: str
    """one_division or next_interval, if that mistake about roundup_power2_divisions gives this size."""

    def sentence(self) -> str:
        return f"block {self.block} of {show(self.span)} takes {self.got} bytes"

    def assertion(self) -> Iterator[str]:
        yield f"got = block_at(blocks[{self.block}].data_ptr())"
        yield f'assert got["size"] in {self.allowed} and got["address"] % {QUANTUM} == 0, got'


@dataclass(frozen=True, kw_only=True)
class WrongSegment(Problem):
    quantity = "placement"
    reads = ("pool_numbers",)
    block: int
    attribute: str
    """stream, pool or large."""
    got: int | None
    expected: int | None

    def sentence(self) -> str:
        return f"block {self.block}'s segment has {self.attribute} {self.got}, not {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield f"got = segment_at(blocks[{self.block}].data_ptr())"
        yield f"assert got.{self.attribute} == {self.expected}, got"


@dataclass(frozen=True, kw_only=True)
class GraphLostMemory(Problem):
    quantity = "placement"
    reads = ("pool_numbers",)
    graph: int
    pool: int
    place: Place
    size: int

    def sentence(self) -> str:
        lost = self.place.address, self.place.address + self.size
        return f"graph {self.graph} writes {show(lost)}, which left its pool"

    def assertion(self) -> Iterator[str]:
        yield f"start = {self.place.expression}"
        yield f"in_pool = [each.span for each in read_segments() if each.pool == {self.pool}]"
        yield f"assert covers(in_pool, (start, start + {self.size})), in_pool"


@dataclass(frozen=True, kw_only=True)
class WrongChecksum(Problem):
    quantity = "contents"
    block: int
    pinned: bool
    got: int
    expected: int

    def sentence(self) -> str:
        block = f"pinned block {self.block}" if self.pinned else f"block {self.block}"
        return f"{block}: the checksum is {self.got:#x}, not {self.expected:#x}"

    def assertion(self) -> Iterator[str]:
        got = (
            f"host_checksum(pinned[{self.block}])"
            if self.pinned
            else f"row_sums.checksums(blocks)[{self.block}]"
        )
        yield f"assert (got := {got}) == {self.expected:#x}, hex(got)"


@dataclass(frozen=True, kw_only=True)
class WrongSample(Problem):
    quantity = "contents"
    block: int
    read_by: str
    """end, copy or item: the field of the sample."""
    index: int
    got: int | list[int] | None
    expected: int | list[int] | None

    def sentence(self) -> str:
        word = f"word {self.index}"
        what = {"end": "the end, by copy", "copy": f"{word}, by copy", "item": f"{word}, by item()"}[
            self.read_by
        ]
        got, expected = (
            bytes(value).hex(" ") if isinstance(value, list) else f"{value or 0:#x}"
            for value in (self.got, self.expected)
        )
        return f"block {self.block}: {what}, is {got}, not {expected}"

    def assertion(self) -> Iterator[str]:
        yield f"got = sample(blocks[{self.block}], {self.index}).{self.read_by}"
        yield f"assert got == {self.expected}, got"


@dataclass(frozen=True, kw_only=True)
class WrongCopy(Problem):
    quantity = "contents"
    block: int
    pattern: int
    got: list[list[int]]
    expected: list[list[int]]

    def sentence(self) -> str:
        found = ", then ".join(f"{count} words of {base:#x} + i" for base, count in self.got)
        return f"block {self.block}: a whole copy holds {found}, not pattern {self.pattern}"

    def assertion(self) -> Iterator[str]:
        yield f"assert results.copy == {self.expected}, results.copy"


@dataclass(frozen=True, kw_only=True)
class _OfAFreedBlock(Problem):
    quantity = "early"
    place: Place
    size: int

    @property
    def shown(self) -> str:
        return show((self.place.address, self.place.address + self.size))

    def assertion(self) -> Iterator[str]:
        yield f"assert awaits_its_streams({self.place.expression})"


class FreedUnderQueuedWork(_OfAFreedBlock):
    def sentence(self) -> str:
        return f"{self.shown} are free while another stream has work on them"


class FreedDuringCapture(_OfAFreedBlock):
    def sentence(self) -> str:
        return f"{self.shown} are free while a capturing stream may use them"


@dataclass(frozen=True, kw_only=True)
class FreedBeforeWorkEnded(_OfAFreedBlock):
    reads = ("row_sums.note", "row_sums.collect")
    reading: int
    """Its index, counted from the end."""

    def sentence(self) -> str:
        return f"{self.shown} are free although another stream is not done"

    def assertion(self) -> Iterator[str]:
        yield f"if row_sums.readings[{self.reading}].busy_at_end:"
        yield f"    assert awaits_its_streams({self.place.expression})"


class FreeDeferredWithoutCause(_OfAFreedBlock):
    quantity = "trace"

    def sentence(self) -> str:
        return f"no other stream used {self.shown}, yet the free is put off"

    def assertion(self) -> Iterator[str]:
        yield f"assert not awaits_its_streams({self.place.expression})"


@dataclass(frozen=True, kw_only=True)
class QueuedWorkReadWrongData(Problem):
    quantity = "early"
    reads = ("row_sums.collect",)
    block_made_in: int
    reading: int
    expected: int

    def sentence(self) -> str:
        return f"work queued before the free of the block from step {self.block_made_in} read other contents"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := row_sums.readings[{self.reading}].checksum) == {self.expected:#x}, hex(got)"


@dataclass(frozen=True, kw_only=True)
class WrongByte(Problem):
    """After copies between buffers."""

    quantity = "contents"
    step: int
    buffer: int
    index: int
    got: int
    expected: int

    def sentence(self) -> str:
        where = f"step {self.step}, byte {self.index} of buffer {self.buffer}"
        return f"{where}: contents = {self.got}, expected {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := readings[{self.step}][{self.index}].item()) == {self.expected}, got"


@dataclass(frozen=True, kw_only=True)
class PeerHasNoAccess(Problem):
    quantity = "access"
    flags: list[int | None]

    def sentence(self) -> str:
        return f"the second GPU's access = {self.flags}, expected {[READ_WRITE] * 2}"

    def assertion(self) -> Iterator[str]:
        yield f"assert results.peer_view.access == {[READ_WRITE] * 2}, results.peer_view"


class OnAnotherGpu(Problem):
    quantity = "placement"

    def sentence(self) -> str:
        return "the block or its source lies on another GPU"

    def assertion(self) -> Iterator[str]:
        yield "assert results.peer_view.on_own_gpus"


@dataclass(frozen=True, kw_only=True)
class WrongCopyFromPeer(Problem):
    quantity = "stretches"
    got: list[list[int]]
    expected: list[list[int]]

    def sentence(self) -> str:
        return f"what the second GPU read back has stretches = {self.got}, expected {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield f"assert results.copy == {self.expected}, results.copy"


@dataclass(frozen=True, kw_only=True)
class ResizedInFailure(Problem):
    quantity = "state"
    size: int
    got: tuple[int, int] | None

    def sentence(self) -> str:
        return (
            f"after a failed resize, a tensor of {self.size} bytes and its storage have the sizes {self.got}"
        )

    def assertion(self) -> Iterator[str]:
        yield f"assert results.sizes in (None, {self.size, self.size}), results.sizes"


class ShapeBeyondStorage(ResizedInFailure):
    """The storage is as it was, and only the shape has changed."""


@dataclass(frozen=True, kw_only=True)
class WrongDeleterCalls(Problem):
    quantity = "state"
    got: list[int] | None

    def sentence(self) -> str:
        return (
            f"before and after its last view went, an import's deleter had run {self.got} times, not [0, 1]"
        )

    def assertion(self) -> Iterator[str]:
        yield "assert results.deleter_calls == [0, 1], results.deleter_calls"
