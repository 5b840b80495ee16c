"""Experiments on the memory history."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from gpucts_cases.allocator.steps.experiments.base import Experiment, note
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Between
from gpucts_reference.allocator.experiments import NO, YES, Expectations, Setup, at_most, exactly

Action = Literal["alloc", "free_requested", "free_completed", "snapshot"]
ACTIONS: tuple[Action, ...] = get_args(Action)
ENOUGH_ENTRIES = 100
_RECORD = "torch.cuda.memory._record_memory_history"


@dataclass(frozen=True, kw_only=True)
class RecordHistory(Experiment):
    """Starts the history in one of its modes, and reads what it has of a block. It stays on afterwards."""

    enabled: Literal["all", "state"] = "all"
    context: Literal["state", "alloc", "all"] | None = None
    stacks: Literal["python", "all"] = "python"
    entries: Annotated[int, Between(1, ENOUGH_ENTRIES)] = ENOUGH_ENTRIES
    skips: Action | None = None
    annotated: bool = False
    """Under the profiler, with metadata, and inside a record_function and a compiled region."""
    legacy: bool = False
    """By the older arguments, which begin with True."""

    def __post_init__(self) -> None:
        if self.legacy and (self.enabled == "state" or self.context == "all" or self.skips or self.annotated):
            raise ValueError("the older arguments cannot say that")

    def apply(self, model: Setup) -> Expectations:
        expected: Expectations = {
            "block has a stack": exactly(self.context is not None),
            "exception kept": YES,
        }
        if self.annotated:
            expected["bytes profiled"] = exactly(512)
        if self.enabled == "state":  # torch keeps the latest entry too
            return expected | {"entries": at_most(1)}
        if self.entries < ENOUGH_ENTRIES:
            return expected | {"entries": at_most(self.entries), "annotations": at_most(self.entries)}
        expected |= {f"{action} entries": exactly(action != self.skips) for action in ACTIONS}
        traced = self.skips != "alloc"
        expected["requests with a stack"] = exactly(traced and self.context in ("alloc", "all"))
        if self.annotated:
            expected["requests with metadata"] = expected["requests in a compiled region"] = exactly(traced)
            expected["annotations"] = exactly(2)
        return expected

    def code(self, model: Setup) -> Iterator[str]:
        yield f"{_RECORD}(None)"
        yield f"{_RECORD}({', '.join(self._arguments())})"
        yield from within(["annotated(found)"] if self.annotated else [], ["block = empty(512)"])
        yield note("block has a stack", 'bool(block_at(block.data_ptr()).get("frames"))')
        yield "del block"
        yield "found |= count_history()"
        yield note("exception kept", "raises(ZeroDivisionError, lambda: (empty(8), 1 / 0))")

    def needs(self) -> Iterator[str]:
        if self.skips:
            yield "skip_actions"
        if self.annotated:
            yield "memory metadata"

    def _arguments(self) -> Iterator[str]:
        if self.legacy:
            yield f"True, record_context={self.context is not None}, trace_alloc_max_entries={self.entries}"
            yield f"trace_alloc_record_context={self.context == 'alloc'}"
            yield f"record_context_cpp={self.stacks == 'all'}"
            return
        yield f"{self.enabled!r}, {self.context!r}, {self.stacks!r}, max_entries={self.entries}"
        if self.skips:
            yield f"skip_actions={[self.skips]}"
        if self.annotated:
            yield "compile_context=True, global_record_annotations=True"


@dataclass(frozen=True, kw_only=True)
class ForgetHistory(Experiment):
    """Records thousands of events twice. A history that has ended, or is full, takes no more memory."""

    context: Literal["alloc", "all"] | None = None
    bounded: bool = False
    """It stays on with few entries, instead of being switched off."""

    def apply(self, model: Setup) -> Expectations:
        return {"heap growth": at_most(2**17)}  # the second time has about 600 KiB of entries

    def code(self, model: Setup) -> Iterator[str]:
        entries = 16 if self.bounded else 10**5
        yield f"{_RECORD}(None)"
        yield "for _ in range(2):"
        yield "    before = heap_in_use()"
        yield f'    {_RECORD}("all", {self.context!r}, "python", max_entries={entries})'
        yield "    cache_blocks(2000, 512)"
        if not self.bounded:
            yield f"    {_RECORD}(None)"
        yield note("heap growth", "heap_in_use() - before")


@dataclass(frozen=True, kw_only=True)
class ChangeHistoryLimit(Experiment):
    """Changes max_entries of a history that is full. Requests of rising sizes must stay in order."""

    first: Annotated[int, Between(2, 1000)] = 16
    second: Annotated[int, Between(1, 1000)]

    def apply(self, model: Setup) -> Expectations:
        return {"entries": at_most(self.second), "requests out of order": NO}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"{_RECORD}(None)"
        yield f'{_RECORD}("all", None, "python", max_entries={self.first})'
        yield f"blocks = [empty(1 + number % 512) for number in range(-{2 * self.first - 2}, 0)]"
        yield f'{_RECORD}("all", None, "python", max_entries={self.second})'
        yield "blocks += [empty(1 + number % 512) for number in range(20 * 512)]"
        yield "found |= count_history()"
        yield f"{_RECORD}(None)"
        yield "del blocks"
