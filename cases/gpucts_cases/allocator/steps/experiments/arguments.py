"""Experiments that give torch's memory functions arguments at or beyond their limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpucts_cases.allocator.steps.experiments.base import Experiment, note
from gpucts_reference.allocator.experiments import NO, YES, Expectations, Setup

Mistake = Literal[
    "statistics of no GPU", "peaks of no GPU", "totals of no GPU", "fraction of no GPU", "limit on no GPU",
    "fraction above one", "pointer into a block", "an exabyte", "negative size", "end of no pool",
    "checkpoint of no pool", "blocks of no pool",
]  # fmt: skip
_NO_GPU, _NO_POOL = "torch.cuda.device_count()", "(0, 2**30)"
_CALLS: dict[Mistake, str] = {
    "statistics of no GPU": f"torch.cuda.memory_stats({_NO_GPU})",
    "peaks of no GPU": f"torch.cuda.reset_peak_memory_stats({_NO_GPU})",
    "totals of no GPU": f"torch.cuda.reset_accumulated_memory_stats({_NO_GPU})",
    "fraction of no GPU": f"torch.cuda.get_per_process_memory_fraction({_NO_GPU})",
    "limit on no GPU": f"torch.cuda.set_per_process_memory_fraction(0.5, {_NO_GPU})",
    "fraction above one": "torch._C._cuda_setMemoryFraction(1.5, gpu)",
    "pointer into a block": "torch.cuda.caching_allocator_delete(block.data_ptr() + 8)",
    "an exabyte": "empty(2**60)",
    "negative size": "torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(-1))",
    "end of no pool": f"torch._C._cuda_endAllocateToPool(gpu, {_NO_POOL})",
    "checkpoint of no pool": f"torch._C._cuda_getCheckpointState(gpu, {_NO_POOL})",
    "blocks of no pool": f"torch._C._cuda_checkPoolLiveAllocations(gpu, {_NO_POOL}, set())",
}


@dataclass(frozen=True, kw_only=True)
class MakeMistake(Experiment):
    """Passes an invalid GPU, pointer, size, fraction or pool. That must raise, and change nothing."""

    on_any_backend = True
    features = ("programs",)

    mistake: Mistake

    def apply(self, model: Setup) -> Expectations:
        return {f"{self.mistake} refused": YES, "figures changed": NO, "contents intact": YES}

    def code(self, model: Setup) -> Iterator[str]:
        figures = "torch.cuda.memory_allocated(), torch.cuda.get_per_process_memory_fraction()"
        yield "block = empty(512).fill_(1)"
        yield f"before = {figures}"
        yield note(
            f"{self.mistake} refused", f"raises((RuntimeError, ValueError), lambda: {_CALLS[self.mistake]})"
        )
        yield note("figures changed", f"({figures}) != before")
        yield note("contents intact", "block.cpu().eq(1).all()")
        yield "del block"

    def objection(self, model: Setup) -> str | None:
        if self.mistake == "negative size" and (
            model.settings.expandable_segments or model.settings.roundup_power2_divisions
        ):
            return "a build that takes it for a huge size could fill the GPU"
        return super().objection(model)


@dataclass(frozen=True, kw_only=True)
class RequestNothing(Experiment):
    """Makes a raw request for no bytes, and deletes its null pointer."""

    on_any_backend = True
    features = ("programs",)

    def apply(self, model: Setup) -> Expectations:
        return {"address": NO, "deletion refused": NO}

    def code(self, model: Setup) -> Iterator[str]:
        yield note("address", "(address := torch.cuda.caching_allocator_alloc(0))")
        yield note("deletion refused", "raises(RuntimeError, torch.cuda.caching_allocator_delete, address)")
