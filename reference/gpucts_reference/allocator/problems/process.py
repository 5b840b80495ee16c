"""A step ends in the wrong way, or changes something else in the process."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_reference.allocator.problems import Place
from gpucts_reference.problems import Problem


@dataclass(frozen=True, kw_only=True)
class NotObserved(Problem):
    """The suite's own fault, which must not pass for a right result."""

    quantity = "outcome"
    what: str

    def sentence(self) -> str:
        return f"the worker did not report {self.what}"


@dataclass(frozen=True, kw_only=True)
class WrongOutcome(Problem):
    """In practice, a capture that should have failed has not."""

    quantity = "outcome"
    got: str
    expected: str

    def sentence(self) -> str:
        return f"the outcome is '{self.got}', not '{self.expected}'"

    def assertion(self) -> Iterator[str]:
        yield "assert not results.invalid_capture_succeeded"


class StillCapturing(Problem):
    quantity = "outcome"

    def sentence(self) -> str:
        return "the outcome is 'still capturing', not 'done'"

    def assertion(self) -> Iterator[str]:
        yield "assert not any(map(is_capturing, streams[1:]))"


@dataclass(frozen=True, kw_only=True)
class SideEffect(Problem):
    quantity = "outcome"
    reads = ("stream_watch",)
    on: str
    """current_gpu, current_stream, other_gpu_statistics or pageable."""

    def sentence(self) -> str:
        return {
            "current_gpu": "another GPU is left current",
            "current_stream": "another stream is left current",
            "other_gpu_statistics": "another GPU's statistics have changed",
            "pageable": "memory that was asked for as pinned is pageable",
        }[self.on]

    def before_step(self) -> Iterator[str]:
        if self.on == "other_gpu_statistics":
            yield "before = allocation_counts(other_gpu)"
        yield "stream_watch.changes.clear()"

    def assertion(self) -> Iterator[str]:
        if self.on == "other_gpu_statistics":
            yield "assert allocation_counts(other_gpu) == before"
        elif self.on == "pageable":
            yield "assert all(block.is_pinned() for block in pinned.values())"
        else:
            yield "assert not stream_watch.changes, stream_watch.changes"


@dataclass(frozen=True, kw_only=True)
class PluggableAllocatorMisused(Problem):
    quantity = "outcome"
    error: str

    def sentence(self) -> str:
        return self.error

    def assertion(self) -> Iterator[str]:
        yield "assert not pluggable_allocator.errors, pluggable_allocator.errors"


@dataclass(frozen=True, kw_only=True)
class InternalAssert(Problem):
    """In place of an OOM error, or of the error that was injected."""

    quantity = "refusal"
    raises = "RuntimeError"
    injected: bool
    error: str

    def sentence(self) -> str:
        what = "an injected driver error ended in" if self.injected else "the memory limit was enforced by"
        return f"{what} another error: {self.error}"


@dataclass(frozen=True, kw_only=True)
class ForkedChildFailed(Problem):
    quantity = "exit"
    status: int
    hung: bool

    def sentence(self) -> str:
        ending = "a hang" if self.hung else self.status
        return f"the process that was to exit with status 0 ended with {ending} (a forked child)"

    def assertion(self) -> Iterator[str]:
        yield "assert results.child_status == 0, results.child_status"


@dataclass(frozen=True, kw_only=True)
class ExitFailed(Problem):
    quantity = "exit"
    shows_at_exit = True
    status: int

    def sentence(self) -> str:
        return f"the process that was to exit with status 0 ended with {self.status} (the program)"


@dataclass(frozen=True, kw_only=True)
class WrongOomObserverCalls(Problem):
    quantity = "observer"
    got: int
    expected: int

    def sentence(self) -> str:
        return f"the out-of-memory observer was called {self.got} times, not {self.expected}"

    def before_step(self) -> Iterator[str]:
        yield "take_oom_observer_calls()"

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := take_oom_observer_calls()) == {self.expected}, got"


@dataclass(frozen=True, kw_only=True)
class WrongOption(Problem):
    quantity = "settings"
    name: str
    got: float | None
    expected: float | None
    reset_by_another: bool
    """The step set other options, and this one went back to its default."""

    def sentence(self) -> str:
        text = f"{self.name} is {self.got}, not {self.expected}"
        return f"{text}, although the step does not name it" if self.reset_by_another else text

    def assertion(self) -> Iterator[str]:
        yield f"assert (got := current_options()[{self.name!r}]) == {self.expected}, got"


@dataclass(frozen=True, kw_only=True)
class WrongKindOfSegment(Problem):
    quantity = "settings"
    place: Place
    expandable_expected: bool
    in_private_pool: bool

    def sentence(self) -> str:
        text = f"expandable_segments:{self.expandable_expected} is not in effect"
        return f"{text} in a private pool" if self.in_private_pool else text

    def assertion(self) -> Iterator[str]:
        yield f"got = segment_at({self.place.expression})"
        yield f"assert got.expandable == {self.expandable_expected}, got"


@dataclass(frozen=True, kw_only=True)
class WrongBackend(Problem):
    quantity = "backend"
    got: str
    expected: str

    def sentence(self) -> str:
        return f"backend = {self.got!r}, expected {self.expected!r}"

    def assertion(self) -> Iterator[str]:
        yield 'got = torch.cuda.get_allocator_backend().replace("hip", "cuda")'
        yield f"assert got == {self.expected!r}, got"


@dataclass(frozen=True, kw_only=True)
class StreamUnusable(Problem):
    quantity = "stream"
    error: str

    def sentence(self) -> str:
        return f"stream: a stream is unusable after its capture was invalidated and ended: {self.error}"


@dataclass(frozen=True, kw_only=True)
class ReferencesLost(Problem):
    """By memory_snapshot, of a number in its argument."""

    quantity = "references lost"
    count: int

    def sentence(self) -> str:
        return f"references lost = {self.count}, expected 0"


class PluggableFreeUnderWork(Problem):
    quantity = "early"

    def sentence(self) -> str:
        return "a pluggable allocator got memory back while work on it was still queued"

    def assertion(self) -> Iterator[str]:
        yield "assert not pluggable_allocator.frees_under_work"
