"""Experiments on the options for GPU memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from gpucts_cases.allocator.steps.experiments.base import Experiment, Size, note
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Between
from gpucts_reference.allocator import MIB, OWN_SEGMENT, SMALL_CHUNK, Settings, round_up
from gpucts_reference.allocator.experiments import (
    NO,
    YES,
    Allowed,
    Expectations,
    Setup,
    at_least,
    at_most,
    exactly,
)

READ_ONCE = ("per_process_memory_fraction",)
"""The options that torch reads only as it starts."""
SET_ONCE = ("pinned_reserve_segment_size_mb", "pinned_use_background_threads")
BadOptions = Literal[
    "no_such_option:1", "expandable_segments:maybe", "max_split_size_mb", "max_split_size_mb:1",
    "garbage_collection_threshold:0", "garbage_collection_threshold:1.5", "roundup_power2_divisions:3",
    "roundup_power2_divisions:[64:3]", "roundup_power2_divisions:[48:2]", "pinned_num_register_threads:3",
    "pinned_num_register_threads:256", "backend:none", "large_segment_size_mb:2",
    "per_process_memory_fraction:1.5", "pinned_reserve_segment_size_mb:0", "max_non_split_rounding_mb:1",
]  # fmt: skip
_SET = "torch.cuda.memory._set_allocator_settings"


def _as_text(settings: Settings) -> str:
    return str(replace(settings, per_process_memory_fraction=None))


@dataclass(frozen=True, kw_only=True)
class ChangeOptions(Experiment):
    """Changes options at run time. It names the others too, since torch would reset some."""

    settings: dict[str, Any]

    def apply(self, model: Setup) -> Expectations:
        if model.has_pinned and self.settings.get("pinned_reserve_segment_size_mb"):
            model.reserve_unknown = True  # torch has looked for that option at the first pinned request
        model.settings, model.changed_options = replace(model.settings, **self.settings), True
        return {}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"{_SET}({_as_text(replace(model.settings, **self.settings))!r})"

    def objection(self, model: Setup) -> str | None:
        if self.settings.keys() & READ_ONCE:
            return "torch reads that option only as it starts"
        if any(getattr(model.settings, name) for name in self.settings.keys() & SET_ONCE):
            return "that option cannot be taken back"
        return super().objection(model)

    def simpler(self) -> Iterator["ChangeOptions"]:
        for name in self.settings:
            yield replace(self, settings={key: value for key, value in self.settings.items() if key != name})

    def needs(self) -> Iterator[str]:
        yield from self.settings
        if self.settings.get("expandable_segments"):
            yield "expandable"


@dataclass(frozen=True, kw_only=True)
class RefuseOptions(Experiment):
    """Sets an option outside its range. That must raise an error, and change nothing."""

    features = ("options in snapshots",)

    text: BadOptions

    def apply(self, model: Setup) -> Expectations:
        return {"refused": YES, "options changed": NO}

    def code(self, model: Setup) -> Iterator[str]:
        yield "before = shown_options()"
        yield note("refused", f"raises((RuntimeError, ValueError, IndexError), {_SET}, {self.text!r})")
        yield note("options changed", "shown_options() != before")
        yield f"{_SET}({_as_text(model.settings)!r})"


def _segment_for(settings: Settings, size: int) -> int:
    """What one request reserves, as the documentation of large_segment_size_mb describes it."""
    rounded = settings.rounded(size)
    if not settings.is_large(size):
        return SMALL_CHUNK
    shares = settings.expandable_segments or rounded < OWN_SEGMENT
    return round_up(rounded, settings.large_chunk if shares else SMALL_CHUNK)


def _block_of(settings: Settings, size: int) -> Allowed:
    return Allowed(settings.block_sizes(size)[0], settings.block_sizes(size)[-1])


@dataclass(frozen=True, kw_only=True)
class Request(Experiment):
    """Makes one request. Its size is rounded, and its segment sized, as the options say."""

    size: Size

    def apply(self, model: Setup) -> Expectations:
        settings, misread = model.settings, model.settings.misreadings(self.size)
        mistakes = {name: _block_of(other, self.size) for name, other in misread.items()}
        if any(other.roundup_power2_divisions is None for other in misread.values()):
            mistakes["no_alignment"] = exactly(self.size)
        block = replace(_block_of(settings, self.size), misreadings=mistakes)
        expected: Expectations = {"bytes allocated": block}
        if settings.large_segment_size_mb and not misread:
            expected["bytes reserved"] = exactly(_segment_for(settings, self.size))
        if not (settings.expandable_segments or misread or block.least <= settings.oversize <= block.most):
            expected["oversize allocations"] = exactly(block.least > settings.oversize)
        return expected

    def code(self, model: Setup) -> Iterator[str]:
        yield f"block = empty({self.size})"
        yield note("bytes allocated", "torch.cuda.memory_allocated()")
        yield note("bytes reserved", "torch.cuda.memory_reserved()")
        yield note("oversize allocations", 'torch.cuda.memory_stats()["oversize_allocations.current"]')
        yield "del block"


@dataclass(frozen=True, kw_only=True)
class Reuse(Experiment):
    """Frees a large block, and asks for one that is `less` bytes smaller. Two options say if it is reused."""

    size: Size
    less: Annotated[int, Between(0)] = 0

    def apply(self, model: Setup) -> Expectations:
        settings, second = model.settings, self.size - self.less
        cached, wanted = _segment_for(settings, self.size), settings.rounded(second)
        if cached < settings.oversize:
            return {"reused": YES}
        on_the_edge = settings.oversize in (cached, wanted) or cached == wanted + settings.rounding_limit
        # With expandable segments, see the known defect max-split-growth.
        if on_the_edge or settings.expandable_segments or settings.rounded(self.size) < settings.oversize:
            return {}
        return {"reused": exactly(wanted > settings.oversize and cached < wanted + settings.rounding_limit)}

    def code(self, model: Setup) -> Iterator[str]:
        ever_reserved = 'torch.cuda.memory_stats()["reserved_bytes.all.allocated"]'
        yield f"empty({self.size})"
        yield f"before = {ever_reserved}"
        yield f"empty({self.size - self.less})"
        yield note("reused", f"{ever_reserved} == before")

    def objection(self, model: Setup) -> str | None:
        sizes = self.size, self.size - self.less
        if sizes[1] <= MIB or any(map(model.settings.misreadings, sizes)):
            return "both requests must be large, and rounded as documented"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class Collect(Experiment):
    """Fills the cache, and makes a request that it cannot serve. Above the threshold, some is released."""

    blocks: Annotated[int, Between(1, 12)] = 8
    """Of 16 MiB, which no option rounds."""
    limited: bool = True
    """There is a memory limit of 256 MiB. Otherwise the threshold is a share of the GPU's capacity."""

    def apply(self, model: Setup) -> Expectations:
        return {"released below the threshold": NO, self._excess(model): NO}

    def code(self, model: Setup) -> Iterator[str]:
        settings = model.settings
        limit = (
            str(256 * MIB) if self.limited else f"capacity() * {settings.per_process_memory_fraction or 1}"
        )
        yield f"cached = cache_blocks({self.blocks}, {16 * MIB})"
        yield f"threshold = {settings.garbage_collection_threshold or 1} * {limit}"
        contexts = (
            [f"memory_limit({limit}, {settings.per_process_memory_fraction or 1.0})"] if self.limited else []
        )
        yield from within([*contexts, "torch.cuda.stream(side)"], ["block = empty(512)"])
        yield f"kept = torch.cuda.memory_reserved() - {SMALL_CHUNK}"
        yield note("released below the threshold", "cached <= threshold and kept < cached")
        yield note(self._excess(model), "kept > threshold")
        yield "del block"

    def objection(self, model: Setup) -> str | None:
        if (
            self.blocks * model.settings.footprint(16 * MIB) > 250 * MIB
            and model.settings.expandable_segments
        ):
            return "the cache must fit the limit"
        return super().objection(model)

    def _excess(self, model: Setup) -> str:
        has_limit = self.limited or (model.settings.per_process_memory_fraction or 1) < 1
        return "kept above the threshold" if has_limit else "kept above the threshold, with no limit"


@dataclass(frozen=True, kw_only=True)
class ExceedFraction(Experiment):
    """Asks for more than per_process_memory_fraction allows, with a block in the cache."""

    on_any_backend = True

    set_now: bool = False
    """It sets a tenth, with throw_on_cudamalloc_oom. Only that option looks at a fraction set at run time."""

    def apply(self, model: Setup) -> Expectations:
        expected: Expectations = {"refused": YES}
        if not self.set_now:
            millionths = round(self._fraction(model) * 1e6)
            expected["millionths allowed"] = Allowed(millionths - 1, millionths + 1)
        if model.native:
            expected[self._rejection] = exactly(self.set_now or bool(model.settings.throw_on_cudamalloc_oom))
        return expected

    def code(self, model: Setup) -> Iterator[str]:
        if self.set_now:
            strict = replace(model.settings, throw_on_cudamalloc_oom=True, per_process_memory_fraction=0.1)
            yield f"{_SET}({str(strict)!r})"
        yield f"cached, before = cache_blocks(1, {16 * MIB}), early_rejections()"
        yield note("millionths allowed", "round(torch.cuda.get_per_process_memory_fraction() * 1e6)")
        request = note("refused", f"runs_out(int({self._fraction(model)} * capacity()) + {64 * MIB})")
        yield from within(["torch.cuda.stream(side)"], [request])
        yield note(
            self._rejection, "early_rejections() == before + 1 and torch.cuda.memory_reserved() == cached"
        )
        if self.set_now:
            throws = bool(model.settings.throw_on_cudamalloc_oom)
            usual = replace(model.settings, throw_on_cudamalloc_oom=throws, per_process_memory_fraction=1.0)
            yield f"{_SET}({str(usual)!r})"

    def objection(self, model: Setup) -> str | None:
        if self.set_now and (not model.native or (model.settings.per_process_memory_fraction or 1) < 1):
            return "it needs torch's own allocator, without a fraction from the start"
        if self._fraction(model) > 0.1:
            return "a build that ignores the limit would take more than a tenth of the GPU"
        return super().objection(model)

    def needs(self) -> Iterator[str]:
        if self.set_now:
            yield "throw_on_cudamalloc_oom"

    @property
    def _rejection(self) -> str:
        return f"rejected early, by a fraction set at {'run time' if self.set_now else 'the start'}"

    def _fraction(self, model: Setup) -> float:
        return 0.1 if self.set_now else model.settings.per_process_memory_fraction or 1


@dataclass(frozen=True, kw_only=True)
class ReserveAddresses(Experiment):
    """Makes a request on a new stream, whose address space expandable_segments_reserve limits."""

    def apply(self, model: Setup) -> Expectations:
        return {"excess address space": at_most(2**30)}  # a driver or a thread may take some of its own

    def code(self, model: Setup) -> Iterator[str]:
        reserve = model.settings.expandable_segments_reserve
        allowed = f"{reserve[:-1]} * 2**30" if isinstance(reserve, str) else f"int({reserve} * capacity())"
        yield "empty(8).fill_(1)"
        yield "before = address_space()"
        yield from within(["torch.cuda.stream(side)"], [f"block = empty({2 * MIB})"])
        yield note("excess address space", f"address_space() - before - {allowed}")
        yield "del block"

    def objection(self, model: Setup) -> str | None:
        if not (model.settings.expandable_segments and model.settings.expandable_segments_reserve):
            return "it needs expandable segments and their reserve"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class ReuseInCapture(Experiment):
    """In a capture, frees a block that other streams read, and asks again.

    It may come back only with graph_capture_record_stream_reuse, once its stream has waited for all of them.
    """

    size: Annotated[int, Between(8, 2**26)] = 8
    readers: Annotated[int, Between(1, 2)] = 1
    joined: Annotated[int, Between(0, 2)] = 0
    """So many of the readers have been waited for."""

    def apply(self, model: Setup) -> Expectations:
        safe = model.settings.graph_capture_record_stream_reuse and self.joined >= self.readers
        return {"reused": exactly(bool(safe)), "copies intact": YES}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"source, other, *copies = (empty({self.size}).fill_(n) for n in range(1, {3 + self.readers}))"
        yield f"readers = other_streams[:{self.readers}]"
        yield "graph = torch.cuda.CUDAGraph()"
        yield from within(
            ["torch.cuda.graph(graph, stream=side)"],
            [
                f"block = empty({self.size}).copy_(source)",
                "for stream, copy in zip(readers, copies):",
                "    stream.wait_stream(side)",
                "    with torch.cuda.stream(stream):",
                "        copy.copy_(block)",
                "    block.record_stream(stream)",
                "address = block.data_ptr()",
                "del block",
                f"for stream in readers[:{self.joined}]:",
                "    side.wait_stream(stream)",
                "other.copy_(source)",
                f"block = empty({self.size}).fill_(0)",
                "for stream in readers:",
                "    side.wait_stream(stream)",
            ],
        )
        yield "graph.replay()"
        yield note("reused", "block.data_ptr() == address")
        yield note("copies intact", "all(copy.cpu().eq(1).all() for copy in copies)")
        yield "del source, copies, copy, other, block, graph"

    def objection(self, model: Setup) -> str | None:
        if model.settings.footprint(self.size) >= model.settings.oversize:
            return "max_split_size_mb could forbid the reuse"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class RunOut(Experiment):
    """Exceeds a memory limit. Nothing changes but the count of errors, and without the limit it works."""

    on_any_backend = True

    size: Size = 64 * MIB
    raw: bool = False

    def apply(self, model: Setup) -> Expectations:
        expected: Expectations = {
            "refused": YES,
            "bytes gained": NO,
            "contents intact": YES,
            "granted later": YES,
        }
        return expected | ({"errors counted": at_least(1)} if model.native else {})

    def code(self, model: Setup) -> Iterator[str]:
        size = self.size + model.settings.large_chunk
        yield "block = empty(8).fill_(1)"
        yield "torch.cuda.synchronize()"
        yield "allocated, errors = torch.cuda.memory_allocated(), oom_errors()"
        limit = f"memory_limit(allocated + {self.size}, {model.settings.per_process_memory_fraction or 1.0})"
        yield from within([limit], [note("refused", f"runs_out({size}, raw={self.raw})")])
        yield note("bytes gained", "torch.cuda.memory_allocated() - allocated")
        yield note("errors counted", "oom_errors() - errors")
        yield note("contents intact", "block.cpu().eq(1).all()")
        yield note("granted later", f"not runs_out({size}, raw={self.raw})")
        yield "del block"
