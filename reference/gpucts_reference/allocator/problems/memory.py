"""The allocator takes too much memory, keeps it, or runs out of it without need."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_reference.allocator import SMALL_CHUNK
from gpucts_reference.allocator.problems import Place
from gpucts_reference.allocator.spans import Span, show
from gpucts_reference.problems import Problem, ProblemOfRounds


@dataclass(frozen=True, kw_only=True)
class _OfIdleMemory(Problem):
    """With the circumstances by which known defects explain that memory is not reused or released."""

    dropped_pool: str = ""
    """mem_pool or graph, if the memory is of a private pool that is gone."""
    pool_of_invalid_capture: bool = False
    stuck_since_invalid_capture: bool = False
    """A capture was invalidated earlier, and this step has released nothing from the cache."""
    stuck_in_entered_pool: bool = False
    """Some thread is inside a MemPool, and this step has released nothing from the cache."""

    @property
    def owner(self) -> str:
        owner = {"": "", "mem_pool": " of a dropped MemPool", "graph": " of a dropped graph's pool"}[
            self.dropped_pool
        ]
        return f"{owner} that an invalid capture used" if self.pool_of_invalid_capture else owner

    @property
    def circumstances(self) -> str:
        text = "; nothing is released since the invalid capture" if self.stuck_since_invalid_capture else ""
        return f"{text}; nothing is released while a pool is entered" if self.stuck_in_entered_pool else text


@dataclass(frozen=True, kw_only=True)
class NeedlessOom(_OfIdleMemory):
    quantity = "out of memory"
    raises = "OutOfMemoryError"
    size: int
    could_use: str
    """own_pool or use_on_oom_pool, where `free` would serve it, or else released_cache."""
    expandable: bool
    free: Span = (0, 0)
    releasable: int = 0

    def sentence(self) -> str:
        kind = "expandable" if self.expandable else "classic"
        idle = f"{self.releasable} idle bytes{self.owner}"
        cause = {
            "own_pool": f"{show(self.free)} are free in its own pool",
            "use_on_oom_pool": f"{show(self.free)} are free in a use_on_oom pool's {kind} segment",
            "released_cache": f"a second try, after giving back {idle}, would succeed",
        }[self.could_use]
        return f"a request for {self.size} bytes runs out of memory, although {cause}{self.circumstances}"


@dataclass(frozen=True, kw_only=True)
class FreeNotCollected(_OfIdleMemory):
    """A request first takes back the freed blocks whose streams are done."""

    quantity = "reuse"
    place: Place

    def sentence(self) -> str:
        return f"the freed block at {self.place.address:#x} still awaits idle streams{self.circumstances}"

    def assertion(self) -> Iterator[str]:
        yield f"assert not awaits_its_streams({self.place.expression})"


class PendingFreeKept(FreeNotCollected):
    quantity = "kept"

    def sentence(self) -> str:
        block = f"the freed block at {self.place.address:#x}"
        return f"not given back: {block}, whose streams are idle{self.circumstances}"


class CaptureStateKept(_OfIdleMemory):
    quantity = "kept"

    def sentence(self) -> str:
        return f"not given back: what a capture allocated for itself{self.circumstances}"

    def assertion(self) -> Iterator[str]:
        yield "assert (got := torch.cuda.memory_allocated()) == 0, got"


@dataclass(frozen=True, kw_only=True)
class IdleMemoryKept(_OfIdleMemory):
    quantity = "kept"
    span: Span
    reserved: int

    def sentence(self) -> str:
        return f"not given back: {show(self.span)}{self.owner}, which hold no live block{self.circumstances}"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := torch.cuda.memory_reserved()) < {self.reserved}, got"


@dataclass(frozen=True, kw_only=True)
class MemoryLeft(Problem):
    quantity = "left"
    allocated: int
    reserved: int

    def sentence(self) -> str:
        left = [self.allocated, self.reserved]
        return f"bytes allocated and reserved at the end: left = {left}, expected [0, 0]"

    def assertion(self) -> Iterator[str]:
        yield "assert (got := [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]) == [0, 0], got"


@dataclass(frozen=True, kw_only=True)
class NeedlessRelease(Problem):
    quantity = "release"
    span: Span

    def sentence(self) -> str:
        return f"this step has no cause to release {show(self.span)}"

    def before_step(self) -> Iterator[str]:
        yield 'before = statistic("reserved_bytes.all.freed", gpu)'

    def assertion(self) -> Iterator[str]:
        yield 'assert statistic("reserved_bytes.all.freed", gpu) <= before'


@dataclass(frozen=True, kw_only=True)
class NeedlessGrowth(Problem):
    quantity = "growth"
    got: int
    allowed: int

    def sentence(self) -> str:
        return f"{self.got} bytes were reserved where {self.allowed} suffice"

    def before_step(self) -> Iterator[str]:
        yield 'before = statistic("reserved_bytes.all.allocated", gpu)'

    def assertion(self) -> Iterator[str]:
        yield 'got = statistic("reserved_bytes.all.allocated", gpu) - before'
        yield f"assert got <= {self.allowed}, got"


@dataclass(frozen=True, kw_only=True)
class LimitExceeded(Problem):
    quantity = "cap"
    before: int
    after: int
    limit: int
    slack: int

    def sentence(self) -> str:
        growth = f"from {self.before} to {self.after} bytes"
        return f"reserved memory went {growth} under a memory limit of {self.limit}"

    def assertion(self) -> Iterator[str]:
        most = max(self.before, self.limit + self.slack)
        yield f"assert (got := torch.cuda.memory_reserved()) <= {most}, got"


@dataclass(frozen=True, kw_only=True)
class LimitReadsWrong(Problem):
    quantity = "cap"
    got: int
    expected: int

    def sentence(self) -> str:
        return f"the memory limit reads as {self.got} bytes, not {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield f"assert abs((got := memory_limit.read()) - memory_limit.bytes) <= {SMALL_CHUNK}, got"


@dataclass(frozen=True, kw_only=True)
class GrowsWithoutBound(ProblemOfRounds):
    """Only for the script. The comparison is one of numbers, so that a ceiling can be a model."""

    rounds: int
    allowed: int

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        yield f"for _ in range({self.rounds}):"
        yield from (f"    {line}" for line in one_round)
        yield f"assert (got := torch.cuda.memory_reserved()) <= {self.allowed}, got"


@dataclass(frozen=True, kw_only=True)
class FdsHeld(ProblemOfRounds):
    quantity = "fds"
    reads = ("fd_counts",)
    count: int
    at_most_one_per_chunk: bool

    def sentence(self) -> str:
        text = f"fds: the process holds {self.count} more while its blocks are live"
        return f"{text}, at most one for each chunk" if self.at_most_one_per_chunk else text

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        yield "for _ in range(3):  # the driver may open files of its own at first"
        yield from (f"    {line}" for line in one_round)
        yield "assert max(fd_counts[-1]) == fd_counts[-1][0], fd_counts[-1]"


class CacheNotReturned(Problem):
    quantity = "returned"

    def sentence(self) -> str:
        return "returned: empty_cache gives the GPU nothing back while a block beside the freed one is live"

    def assertion(self) -> Iterator[str]:
        yield "assert returns_beside_a_live_block()"


@dataclass(frozen=True, kw_only=True)
class PinnedMemoryNotReused(Problem):
    quantity = "pinned growth"
    got: int
    allowed: int
    behind_another_stream: bool
    """An earlier upload was still queued on another stream, whose block nobody waited for."""

    def sentence(self) -> str:
        return f"{self.got} more bytes were pinned, where {self.allowed} suffice"

    def before_step(self) -> Iterator[str]:
        yield "before = bytes_ever_pinned()"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := bytes_ever_pinned() - before) <= {self.allowed}, got"


@dataclass(frozen=True, kw_only=True)
class WrongOomFigure(Problem):
    quantity = "message"
    guard = "keeping_the_oom_message()"
    figure: str
    """requested, allowed, allocated, in_private_pools or unallocated."""
    got: int
    least: int
    most: int
    takes_idle_for_allocated: bool
    """It would be right if the idle memory of private pools were the memory allocated in them."""

    def sentence(self) -> str:
        right = self.least if self.least == self.most else f"{self.least} to {self.most}"
        return f"the OOM message gives about {self.got} bytes as {self.figure}, not {right}"

    def assertion(self) -> Iterator[str]:
        yield f"figure = figures_in(oom_messages[-1]).get({self.figure!r})"
        yield f"assert not figure or figure.could_be({self.least}, {self.most}), oom_messages[-1]"


class UselessOomAdvice(Problem):
    quantity = "message"
    guard = "keeping_the_oom_message()"

    def sentence(self) -> str:
        return "the OOM message advises expandable_segments:True, which is already set"

    def assertion(self) -> Iterator[str]:
        yield "assert not advises_expandable_segments(oom_messages[-1]), oom_messages[-1]"
