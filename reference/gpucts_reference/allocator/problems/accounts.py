"""The trace, the snapshot, the statistics and the driver disagree with each other, or with the steps."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_reference.allocator.observation import READ_WRITE
from gpucts_reference.allocator.problems import Place
from gpucts_reference.allocator.spans import Span, show
from gpucts_reference.problems import Problem


@dataclass(frozen=True, kw_only=True)
class _OfTheLedger(Problem):
    quantity = "trace"
    reads = ("restart_trace",)
    span: Span

    def assertion(self) -> Iterator[str]:
        yield f"found = [each for each in replay_trace() if isinstance(each, {type(self).__name__})]"
        yield "assert not found, found"


@dataclass(frozen=True, kw_only=True)
class NotMapped(_OfTheLedger):
    handed_out: bool

    def sentence(self) -> str:
        return f"{show(self.span)} were {'handed out' if self.handed_out else 'released'} but are not mapped"


@dataclass(frozen=True, kw_only=True)
class StillInUse(_OfTheLedger):
    quantity = "overlap"
    used: Span
    handed_out: bool

    def sentence(self) -> str:
        verb = "handed out" if self.handed_out else "released"
        return f"{show(self.span)} were {verb} while {show(self.used)} are in use"


class MappedTwice(_OfTheLedger):
    def sentence(self) -> str:
        return f"{show(self.span)} were mapped over mapped memory"


class FreeNotRequested(_OfTheLedger):
    def sentence(self) -> str:
        return f"a free of {show(self.span)} completed that nobody requested"


@dataclass(frozen=True, kw_only=True)
class RangeOnlyInOneAccount(_OfTheLedger):
    account: str

    def sentence(self) -> str:
        return f"only the {self.account} has a run of {show(self.span)}"


@dataclass(frozen=True, kw_only=True)
class BlockOnlyInOneAccount(_OfTheLedger):
    quantity = "snapshot"
    account: str
    live: bool

    def sentence(self) -> str:
        state = "live" if self.live else "awaiting its streams"
        return f"only the {self.account} has {show(self.span)} as {state}"


@dataclass(frozen=True, kw_only=True)
class SegmentNotTiled(Problem):
    quantity = "snapshot"
    span: Span

    def sentence(self) -> str:
        return f"blocks and chunks do not tile the segment of {show(self.span)}"

    def assertion(self) -> Iterator[str]:
        yield "assert not (found := [*check_tiling(read_segments())]), found"


@dataclass(frozen=True, kw_only=True)
class SegmentsOverlap(SegmentNotTiled):
    quantity = "overlap"
    other: Span

    def sentence(self) -> str:
        return f"segments of {show(self.span)} and {show(self.other)} overlap"


@dataclass(frozen=True, kw_only=True)
class WrongTraceEvent(Problem):
    quantity = "trace"
    reads = ("restart_trace",)
    action: str
    address: int
    size: int
    missing: bool
    expected: int
    """How many events with this action and size the step should leave."""

    def sentence(self) -> str:
        fault = "lacks the" if self.missing else "has a stray"
        return f"the trace {fault} {self.action} of {self.size} bytes at {self.address:#x}"

    def before_step(self) -> Iterator[str]:
        yield "earlier = len(read_trace())"

    def assertion(self) -> Iterator[str]:
        wanted = f"(action, size) == {self.action, self.size}"
        yield f"found = [address for action, address, size in read_trace()[earlier:] if {wanted}]"
        yield f"assert len(found) == {self.expected} and {{*found}} <= {{0, *addresses}}, found"


@dataclass(frozen=True, kw_only=True)
class WrongStatistic(Problem):
    quantity = "statistics"
    name: str
    got: int
    expected: int

    def sentence(self) -> str:
        return f"{self.name} is {self.got}, not {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := statistic({self.name!r}, gpu, other_gpu)) == {self.expected}, got"


@dataclass(frozen=True, kw_only=True)
class WrongPinnedStatistic(Problem):
    """Of the bytes that the pinned allocator holds."""

    quantity = "statistics"
    figure: str
    got: int
    expected: int
    resets: str | None

    def sentence(self) -> str:
        return f"pinned bytes.{self.figure} is {self.got}, not {self.expected}"

    def before_step(self) -> Iterator[str]:
        """The checks take pinned memory too, so a script's figures are not the worker's."""
        yield "before = pinned_statistics().held"

    def assertion(self) -> Iterator[str]:
        yield f"wrong = [*wrong_pinned_figures(before, pinned_statistics().held, {self.resets!r})]"
        yield "assert not wrong, wrong"


@dataclass(frozen=True, kw_only=True)
class PinnedBytesMiscounted(Problem):
    quantity = "pinned statistics"
    error: str
    """too_few, held_at_the_end or too_many."""
    live: int
    in_use: int
    held: int

    def sentence(self) -> str:
        error = {
            "too_few": "too few in use or held",
            "held_at_the_end": "memory is held at the end",
            "too_many": "too many in use",
        }[self.error]
        counted = f"the statistics have {self.in_use} of {self.held}"
        return f"{error}: {self.live} pinned bytes are live, and {counted}"

    def assertion(self) -> Iterator[str]:
        condition = {
            "too_few": f"min(found.in_use, found.held[0]) >= {self.live}",
            "held_at_the_end": "found.held[0] == 0",
            "too_many": "found.in_use <= found.held[0]",
        }[self.error]
        yield "found = pinned_statistics()"
        yield f"assert {condition}, found"


@dataclass(frozen=True, kw_only=True)
class WrongSegmentsListed(Problem):
    quantity = "snapshot"
    reads = ("pool_numbers",)
    pool: int | None
    got: int
    expected: int

    def sentence(self) -> str:
        source = "memory_snapshot()" if self.pool is None else f"snapshot() of the pool from step {self.pool}"
        return f"{source} has {self.got} segments, and not the right {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield f"right = sorted(each.address for each in read_segments() if {self.pool} in (None, each.pool))"
        yield f"assert (got := listed_segments(gpu, pools.values())[{self.pool}]) == right, (got, right)"


@dataclass(frozen=True, kw_only=True)
class WrongAccess(Problem):
    quantity = "driver"
    place: Place
    mapped: bool
    """According to torch."""
    flags: int | str | None

    def sentence(self) -> str:
        address = f"{self.place.address:#x}"
        if self.mapped:
            return f"torch calls {address} mapped, but the driver's access flags there are {self.flags}"
        return f"torch calls {address} a hole, but the driver has a mapping there, with flags {self.flags}"

    def assertion(self) -> Iterator[str]:
        flags = f"chunk_access(driver_of(host), {self.place.expression})"
        yield f"assert (got := {flags}) == {READ_WRITE if self.mapped else None}, got"


@dataclass(frozen=True, kw_only=True)
class SegmentNotFreed(Problem):
    quantity = "driver"
    place: Place
    size: int

    def sentence(self) -> str:
        return f"torch calls {self.place.address:#x} freed, but the driver still has it"

    def assertion(self) -> Iterator[str]:
        yield f"address = {self.place.expression}"
        yield f"assert driver_of(host).allocation_at(address) != (address, {self.size})"


@dataclass(frozen=True, kw_only=True)
class MemoryNotAccountedFor(Problem):
    quantity = "holdings"
    pluggable: bool
    held: int
    known: int

    def sentence(self) -> str:
        source = "the pluggable allocator's" if self.pluggable else "the driver's"
        return f"torch holds {self.held} bytes of {source} memory, and knows of {self.known}"

    def assertion(self) -> Iterator[str]:
        counter = "pluggable_allocator" if self.pluggable else "injector"
        yield f"assert (got := {counter}.bytes_held()) == {self.known}, got"


@dataclass(frozen=True, kw_only=True)
class ReservationsKept(Problem):
    quantity = "holdings"
    count: int
    usable: int
    left_by_failed_requests: bool

    def sentence(self) -> str:
        text = f"torch holds {self.count} reservations of address space, and can use {self.usable}"
        return (
            f"{text}; requests that failed in pools have left the rest"
            if self.left_by_failed_requests
            else text
        )

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := injector.reservations_held()) <= {self.usable}, got"


@dataclass(frozen=True, kw_only=True)
class StillPinned(Problem):
    quantity = "holdings"
    reads = ("pinned_addresses",)
    count: int

    def sentence(self) -> str:
        return f"torch holds no pinned memory, and the driver has {self.count} of its blocks"

    def assertion(self) -> Iterator[str]:
        yield "assert not any(map(is_pinned, pinned_addresses))"


@dataclass(frozen=True, kw_only=True)
class BlockWithoutOwner(Problem):
    quantity = "snapshot"
    address: int

    def sentence(self) -> str:
        return f"the block at {self.address:#x} is in use, and nothing owns it"

    def assertion(self) -> Iterator[str]:
        yield 'in_use = {row[0] for each in read_segments() for row in each.blocks if row[3] != "inactive"}'
        yield "assert in_use <= {addresses[0], *(block.data_ptr() for block in blocks.values())}"
