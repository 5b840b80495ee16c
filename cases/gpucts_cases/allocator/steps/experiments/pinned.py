"""Experiments on the options for pinned memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

from gpucts_cases.allocator.steps.experiments.base import Experiment, note
from gpucts_cases.kits.steps.lines import within
from gpucts_cases.kits.steps.step import Between
from gpucts_reference.allocator import MIB, size_class
from gpucts_reference.allocator.experiments import (
    NO,
    YES,
    Allowed,
    Expectations,
    Setup,
    Unspecified,
    at_least,
    exactly,
)

PinnedSize = Annotated[int, Between(8, 2**28)]


@dataclass(frozen=True, kw_only=True)
class _Pins(Experiment):
    features: ClassVar[tuple[str, ...]] = ("pinned statistics",)
    on_any_backend = True

    def take(self, model: Setup) -> Expectations:
        model.has_pinned = True
        model.reserve_unknown |= bool(model.settings.pinned_reserve_segment_size_mb)
        return self.apply(model)


@dataclass(frozen=True, kw_only=True)
class PinTwice(_Pins):
    """Pins and frees a block, and then one of `more` bytes more. Options limit rounding and caching."""

    size: PinnedSize
    more: Annotated[int, Between(0, 2**28)] = 0

    def apply(self, model: Setup) -> Expectations:
        settings, second = model.settings, self.size + self.more
        taken = Allowed(self.size, size_class(self.size) if settings.rounds_pinned(self.size) else self.size)
        expected: Expectations = {"bytes pinned": taken, "is pinned": YES, "upload intact": YES}
        if not settings.caches_pinned(self.size):
            expected["bytes cached"] = NO
        elif settings.caches_pinned(taken.most):
            expected["bytes cached"] = taken
            if not self.more:
                expected["reused"] = YES
        return expected | {"bytes under the second block": at_least(second)}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"block = pinned({self.size}).fill_(7)"
        yield note("bytes pinned", "pinned_bytes()")
        yield note("is pinned", "block.is_pinned()")
        yield "address = block.data_ptr()"
        yield "del block"
        yield note("bytes cached", "pinned_bytes()")
        yield f"block = pinned({self.size + self.more})"
        yield note("reused", "block.data_ptr() == address")
        yield note("bytes under the second block", "pinned_bytes()")
        yield f"block[:{self.size}].fill_(9)"
        yield note("upload intact", f"block[:{self.size}].cuda(non_blocking=True).cpu().eq(9).all()")
        yield "del block"


@dataclass(frozen=True, kw_only=True)
class PinAfterUpload(_Pins):
    """Frees a pinned block behind a slow upload. It must be reused afterwards, and not before."""

    size: PinnedSize = 128

    def apply(self, model: Setup) -> Expectations:
        return {"upload intact": YES, "reused in the end": YES}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"block, target = pinned({self.size}).fill_(1), empty({self.size})"
        yield from within(
            ["torch.cuda.stream(side)"], ["keep_busy(40_000_000)", "target.copy_(block, non_blocking=True)"]
        )
        yield "address = block.data_ptr()"
        yield "del block"
        yield f"other = pinned({self.size}).fill_(2)"
        yield "side.synchronize()"
        yield note("upload intact", "target.cpu().eq(1).all()")
        yield note("reused in the end", f"other.data_ptr() == address or comes_back(address, {self.size})")
        yield "del other, target"

    def objection(self, model: Setup) -> str | None:
        if not model.settings.rounds_pinned(size_class(self.size)):
            return "the options do not cache such a block"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class CountHostAllocs(_Pins):
    """Pins a second block. With cudaHostRegister or a reserve segment, that takes no cudaHostAlloc."""

    features = ("pinned statistics", "refusals")

    def apply(self, model: Setup) -> Expectations:
        other_source = (
            model.settings.pinned_use_cuda_host_register or model.settings.pinned_reserve_segment_size_mb
        )
        return {"calls of cudaHostAlloc": exactly(not other_source)}

    def code(self, model: Setup) -> Iterator[str]:
        yield "first = pinned(4096)"
        yield note("calls of cudaHostAlloc", "count_host_allocs(host, 4096)")
        yield "del first"

    def objection(self, model: Setup) -> str | None:
        if model.reserve_unknown:
            return "the reserve segment may have no room"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class RecordPinnedRounding(_Pins):
    """Records how far pinned memory is rounded up."""

    def apply(self, model: Setup) -> Expectations:
        return {"MiB pinned": Unspecified("MiB that a pinned block of 33 MiB takes")}

    def code(self, model: Setup) -> Iterator[str]:
        yield f"block = pinned({33 * MIB})"
        yield note("MiB pinned", "pinned_bytes() >> 20")
        yield "del block"


@dataclass(frozen=True, kw_only=True)
class PinInAPool(_Pins):
    """Pins in a HostMemPool. Its cache is its own, and goes with it."""

    features = ("pinned statistics", "host pools")

    size: PinnedSize = 128

    def apply(self, model: Setup) -> Expectations:
        return {
            "users inside": exactly(2),
            "reused outside": NO,
            "reused inside": YES,
            "bytes left pinned": NO,
        }

    def code(self, model: Setup) -> Iterator[str]:
        inside = ["torch.cuda.use_mem_pool(pool)"]
        yield "pool = torch.cuda.HostMemPool()"
        yield from within(inside, [f"block = pinned({self.size})", note("users inside", "pool.use_count()")])
        yield "address = block.data_ptr()"
        yield "del block"
        yield note("reused outside", f"pinned({self.size}).data_ptr() == address")
        yield from within(inside, [note("reused inside", f"pinned({self.size}).data_ptr() == address")])
        yield "del pool"
        yield "torch.accelerator.empty_host_cache()"
        yield note("bytes left pinned", "pinned_bytes()")

    def objection(self, model: Setup) -> str | None:
        if not model.settings.rounds_pinned(size_class(self.size)):
            return "the options do not cache such a block"
        return super().objection(model)
