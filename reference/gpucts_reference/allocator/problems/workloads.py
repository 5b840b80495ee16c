"""A step that should change nothing has changed something. The assertions use worker/training.py."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_reference.problems import Problem


class ResultChanged(Problem):
    quantity = "result"

    def sentence(self) -> str:
        return "the result differs from that of the same program without its neutral steps"

    def assertion(self) -> Iterator[str]:
        yield "assert is_as_expected(results, expected)"


@dataclass(frozen=True, kw_only=True)
class StateChanged(Problem):
    quantity = "state"
    part: str
    """allocated, random_state, current_stream, capturing or buffer."""
    before: object
    after: object

    def sentence(self) -> str:
        change = f"from {self.before} to {self.after}"
        return {
            "allocated": f"the allocated bytes went {change}",
            "random_state": "the random number generator's state has changed",
            "current_stream": "another stream is left current",
            "capturing": "the current stream is left capturing",
            "buffer": f"a tensor's shape, address and storage size went {change}",
        }[self.part]

    def before_step(self) -> Iterator[str]:
        yield "before = read_state(buffer)"

    def assertion(self) -> Iterator[str]:
        yield f"got, was = read_state(buffer).{self.part}, before.{self.part}"
        yield "assert got == was, (was, got)"


class BufferChanged(StateChanged):
    """The tensor that steps fail to resize."""


@dataclass(frozen=True, kw_only=True)
class ReservedBelowLive(Problem):
    quantity = "statistics"
    reserved: int
    live: int

    def sentence(self) -> str:
        return f"memory_reserved is {self.reserved}, although graphs hold {self.live} bytes"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := torch.cuda.memory_reserved()) >= {self.live}, got"
