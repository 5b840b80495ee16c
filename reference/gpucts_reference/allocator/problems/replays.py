"""What can go wrong in the replay of a job's requests."""

from dataclasses import dataclass

from gpucts_reference.allocator.spans import Span, show
from gpucts_reference.problems import Problem


@dataclass(frozen=True, kw_only=True)
class ReplayProblem(Problem):
    blocks: tuple[int, ...] = ()
    """The numbers of the blocks that it concerns. Shrinking tries these alone first."""


@dataclass(frozen=True, kw_only=True)
class LiveBlockHandedOut(ReplayProblem):
    quantity = "overlap"
    span: Span
    used: Span

    def sentence(self) -> str:
        new, old = self.blocks
        return f"block {new} got {show(self.span)}, which overlap live block {old}, {show(self.used)}"


@dataclass(frozen=True, kw_only=True)
class WrongEndsOfBlock(ReplayProblem):
    quantity = "contents"
    got: list[int]
    expected: list[int]

    def sentence(self) -> str:
        words = f"the first and last words of block {self.blocks[0]}"
        return f"{words} were {self.got} as it was freed, but {self.expected} had been written"


@dataclass(frozen=True, kw_only=True)
class WrongBlockListed(ReplayProblem):
    quantity = "snapshot"
    address: int
    got: tuple[int, int] | None
    expected: tuple[int, int] | None

    def sentence(self) -> str:
        got, expected = (
            f"{block[0]} live bytes of stream {block[1]:#x}" if block else "no live block"
            for block in (self.got, self.expected)
        )
        return f"at {self.address:#x} the snapshot has {got}, but the program has {expected}"


@dataclass(frozen=True, kw_only=True)
class WrongStatisticInReplay(ReplayProblem):
    quantity = "statistics"
    name: str
    got: int
    least: int
    most: int

    def sentence(self) -> str:
        right = self.least if self.least == self.most else f"{self.least} to {self.most}"
        return f"{self.name} = {self.got}, expected {right}"


@dataclass(frozen=True, kw_only=True)
class LeftAfterReplay(ReplayProblem):
    quantity = "left"
    reserved: int

    def sentence(self) -> str:
        return f"{self.reserved} bytes stay reserved after every block was freed and the cache was emptied"


@dataclass(frozen=True, kw_only=True)
class NeverSettles(ReplayProblem):
    quantity = "steady state"
    bytes_exchanged: list[int]
    new_pinned_blocks: list[int]

    def sentence(self) -> str:
        cost = f"took or gave back {self.bytes_exchanged} bytes"
        if any(self.new_pinned_blocks[1:]):
            cost += f", and pinned {self.new_pinned_blocks} new blocks"
        return (
            f"the same requests keep calling the driver, where the cache should serve them: the rounds {cost}"
        )
