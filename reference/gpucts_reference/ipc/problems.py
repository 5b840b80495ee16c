"""What can be wrong with shared tensors. The assertions use the names in ipc's worker/helpers.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpucts_reference.allocator.spans import Span, show
from gpucts_reference.ipc.observation import SAMPLE_STRIDE
from gpucts_reference.problems import Problem, ProblemOfRounds

Allocation = tuple[int, int]
"""The number of the step that made it, and its size. A script finds its address by that number."""


@dataclass(frozen=True, kw_only=True)
class _InProcess(Problem):
    process: int

    def _there(self, line: str) -> str:
        return f"p{self.process}.call({line!r})"

    def _expect(self, expression: str, expected: object) -> str:
        return self._there(f"assert (got := {expression}) == {expected!r}, got")


@dataclass(frozen=True, kw_only=True)
class _OfTensor(_InProcess):
    tensor: int
    imported: bool

    @property
    def _whose(self) -> str:
        return f"process {self.process}'s {'imported' if self.imported else 'own'} tensor {self.tensor}"


@dataclass(frozen=True, kw_only=True)
class WrongContents(_OfTensor):
    quantity = "contents"
    reading: Literal["first", "last", "samples", "sum"]
    sample: int = 0
    got: int
    expected: int
    lacks_queued_write: bool
    """Each word is as it was just before or just after the write that was queued when it was sent."""
    read_after: int | None
    """A process whose queued write had finished, although this one did not wait for it."""

    def sentence(self) -> str:
        what = {
            "first": "the first word, by item(),",
            "last": "the last word, by copy,",
            "samples": f"word {self.sample * SAMPLE_STRIDE}",
            "sum": "the sum",
        }[self.reading]
        text = f"{self._whose}: {what} is {self.got:#x}, not {self.expected:#x}"
        return f"{text}, as before the queued write" if self.lacks_queued_write else text

    def assertion(self) -> Iterator[str]:
        if self.read_after is not None:
            yield f"p{self.read_after}.call('torch.cuda.synchronize()')"
        tensor = f"tensors[{self.tensor}]"
        expression = {
            "first": f"{tensor}[0].item()",
            "last": f"{tensor}[-1].cpu().item()",
            "samples": f"kernels.readable({tensor})[{self.sample * SAMPLE_STRIDE}].clone().item()",
            "sum": f"kernels.readable({tensor}).sum().item() % 2**64",
        }[self.reading]
        yield self._there(f"assert (got := {expression}) == {self.expected:#x}, hex(got)")


@dataclass(frozen=True, kw_only=True)
class WrongLength(_OfTensor):
    quantity = "contents"
    samples: int
    expected: int

    def sentence(self) -> str:
        return f"{self._whose}: it has {self.samples} samples, not {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield self._expect(f"len(tensors[{self.tensor}][::{SAMPLE_STRIDE}])", self.expected)


@dataclass(frozen=True, kw_only=True)
class WrongView(_InProcess):
    quantity = "view"
    reads = ("imports[",)
    tensor: int
    attribute: str
    got: object
    expected: object

    def sentence(self) -> str:
        return f"it arrived with {self.attribute} = {self.got}, not {self.expected}"

    def assertion(self) -> Iterator[str]:
        yield self._expect(f"imports[{self.tensor}].arrival.{self.attribute}", self.expected)


@dataclass(frozen=True, kw_only=True)
class HandleChanged(Problem):
    quantity = "handle"
    reads = ("handles[",)
    tensor: int
    step: int
    earlier_step: int

    def sentence(self) -> str:
        return f"tensor {self.tensor} was exported before, with another handle"

    def assertion(self) -> Iterator[str]:
        yield f"assert handles[{self.step}] == handles[{self.earlier_step}], handles"


@dataclass(frozen=True, kw_only=True)
class DriverHandleChanged(Problem):
    quantity = "handle"
    differing_bytes: int

    def sentence(self) -> str:
        return f"handle: the same memory is exported with another handle: {self.differing_bytes} bytes differ"


@dataclass(frozen=True, kw_only=True)
class MappedTwice(_InProcess):
    quantity = "handle"
    tensor: int
    other: int

    def sentence(self) -> str:
        return "two imports of one storage lie at different addresses"

    def assertion(self) -> Iterator[str]:
        one, other = (f"tensors[{name}].untyped_storage().data_ptr()" for name in (self.tensor, self.other))
        yield self._there(f"assert {one} == {other}")


class MappedAgainForNewHandle(MappedTwice):
    def sentence(self) -> str:
        return f"{super().sentence()}, having come with another handle"


@dataclass(frozen=True, kw_only=True)
class ReusedInUse(_InProcess):
    quantity = "early"
    reads = ("addresses[",)
    tensor: int
    new: Allocation
    in_use: Allocation

    def sentence(self) -> str:
        return f"tensor {self.tensor} was given memory that is still in use"

    def assertion(self) -> Iterator[str]:
        (new, new_size), (old, old_size) = self.new, self.in_use
        yield self._there(
            f"assert not {-new_size} < addresses[{new}] - addresses[{old}] < {old_size}, addresses"
        )


def _blocks(*allocations: Allocation) -> str:
    return ", ".join(f"(addresses[{step}], {size})" for step, size in allocations)


@dataclass(frozen=True, kw_only=True)
class FreedInUse(_InProcess):
    quantity = "early"
    reads = ("addresses[",)
    span: Span
    allocation: Allocation

    def sentence(self) -> str:
        return f"process {self.process} has freed {show(self.span)} that are in use"

    def assertion(self) -> Iterator[str]:
        yield self._there(f"assert {_blocks(self.allocation)} in (live := allocator_state().live), live")


@dataclass(frozen=True, kw_only=True)
class NotCollected(_InProcess):
    quantity = "kept"
    reads = ("addresses[",)
    span: Span
    may_keep: list[Allocation]

    def sentence(self) -> str:
        return f"process {self.process} keeps {show(self.span)} that nobody uses"

    def assertion(self) -> Iterator[str]:
        allowed = f" - {{{_blocks(*self.may_keep)}}}" if self.may_keep else ""
        yield self._there(f"assert not (unused := allocator_state().live{allowed}), unused")


@dataclass(frozen=True, kw_only=True)
class StillReserved(_InProcess):
    quantity = "kept"
    reserved: int

    def sentence(self) -> str:
        return f"process {self.process} still reserves {self.reserved} bytes"

    def assertion(self) -> Iterator[str]:
        yield self._expect("allocator_state().reserved", 0)


@dataclass(frozen=True, kw_only=True)
class WrongMapping(_InProcess):
    quantity = "kept"
    reads = ("mapping.",)
    mapped_before: bool
    mapped_after: bool

    def sentence(self) -> str:
        mapped = [self.mapped_before, self.mapped_after]
        return f"before and after the last import is dropped, the driver calls it mapped: {mapped}"

    def assertion(self) -> Iterator[str]:
        yield self._expect("mapping.before_and_after", (True, False))


@dataclass(frozen=True, kw_only=True)
class ExitFailed(_InProcess):
    quantity = "exit"
    status: int

    def sentence(self) -> str:
        return f"process {self.process} was to exit with status 0, and ended with {self.status}"

    def assertion(self) -> Iterator[str]:
        yield "assert status == 0, status"


@dataclass(frozen=True, kw_only=True)
class WrongSegmentKind(_InProcess):
    quantity = "settings"
    expected: bool

    def sentence(self) -> str:
        return f"expandable_segments:{self.expected} is not in effect in process {self.process}"

    def assertion(self) -> Iterator[str]:
        yield self._there(f"assert {not self.expected} not in allocator_state().segment_kinds")


@dataclass(frozen=True, kw_only=True)
class BlocksNotCounted(_InProcess):
    quantity = "statistics"
    uncounted: int

    def sentence(self) -> str:
        return f"memory_allocated() of process {self.process} misses {self.uncounted} bytes of its blocks"

    def assertion(self) -> Iterator[str]:
        yield self._expect("allocator_state().uncounted", 0)


def _limit_growth(one_round: list[str], counter: str, allowed: int) -> Iterator[str]:
    yield "for _ in range(3):  # the first rounds are a warm-up"
    yield from (f"    {line}" for line in one_round)
    yield f"assert (extra := holding[{counter!r}] - at_start[{counter!r}]) <= {allowed}, extra"


@dataclass(frozen=True, kw_only=True)
class FdsHeld(ProblemOfRounds):
    quantity = "fds"
    reads = ("at_start = ", "holding = ")
    count: int
    at_most_one_per_chunk: bool

    def sentence(self) -> str:
        text = f"fds: the importer holds {self.count} more while it has the tensors"
        return f"{text}, at most one for each chunk" if self.at_most_one_per_chunk else text

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        return _limit_growth(one_round, "fds", 0)


@dataclass(frozen=True, kw_only=True)
class TooMuchAddressSpace(ProblemOfRounds):
    """Only for the script. The comparison is one of numbers, so that a ceiling can be a model."""

    reads = FdsHeld.reads
    allowed: int

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        return _limit_growth(one_round, "address space", self.allowed)
