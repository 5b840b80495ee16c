"""Looks at everything after a step, without asking the allocator for memory."""

from collections.abc import Iterable
from typing import Any

import torch

from gpucts.host import Host
from gpucts_cases.allocator.worker.blocks import addresses
from gpucts_cases.allocator.worker.contents import sample
from gpucts_cases.allocator.worker.mappings import Mappings, driver_of
from gpucts_cases.allocator.worker.pinned import host_checksum, pinned_addresses
from gpucts_cases.allocator.worker.pools import listed_segments, pool_numbers
from gpucts_cases.allocator.worker.results import results, stream_watch
from gpucts_cases.allocator.worker.snapshots import (
    allocation_counts,
    read_segments,
    read_trace,
    restart_trace,
    take_oom_observer_calls,
)
from gpucts_cases.kits.worker.garbage import without_garbage_collection
from gpucts_reference.allocator import SMALL_CHUNK
from gpucts_reference.allocator.observation import FIGURES, Contents, Results, SideEffectKind, Snapshot

_COUNTERS = ("num_ooms", "reserved_bytes.all.peak", "allocated_bytes.all.peak")
_DRIVER_COUNTERS = ("num_device_alloc", "num_device_free")
_TOTALS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_WITH_FIGURES = {
    f"{name}.{pool}": [f"{name}.{pool}.{figure}" for figure in FIGURES]
    for name in (
        *("allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes"),
        *("reserved_bytes", "segment", "inactive_split", "inactive_split_bytes"),
    )
    for pool in ("all", "small_pool", "large_pool")
}


class Observer:
    def __init__(self, host: Host, other_gpu: int, large_chunk: int) -> None:
        """`other_gpu` is current while statistics are read, unless it is -1."""
        self._host, self._other_gpu, self._large_chunk = host, other_gpu, large_chunk
        capacity = torch.cuda.get_device_properties(host.index).total_memory
        self._mappings = Mappings(driver_of(host), capacity, large_chunk)
        self._statistics = [*_COUNTERS, *(f"{name}.current" for name in _WITH_FIGURES)]
        if "driver call counts" not in host.cannot:
            self._statistics += _DRIVER_COUNTERS
        self._other_counts = allocation_counts(other_gpu) if other_gpu >= 0 else None
        self.addresses_seen = 0
        addresses.clear()
        pool_numbers.clear()
        pinned_addresses.clear()
        self.take_side_effects()
        self.take_results()
        take_oom_observer_calls()

    @without_garbage_collection()
    def snapshot(self, pools: Iterable[Any], thorough: bool) -> Snapshot:
        """The totals and the listings are read only if `thorough`: each costs as much as all statistics."""
        gpu, snapshot = self._host.index, torch.cuda.memory._snapshot()
        restart_trace()
        with torch.cuda.device(gpu):
            trace, segments = read_trace(snapshot), read_segments(snapshot)
        for segment in segments:
            segment.large_chunk = self._large_chunk
        with torch.cuda.device(self._other_gpu):
            everything = torch.cuda.memory_stats(gpu)
            statistics = {name: everything[name] for name in self._statistics}
            if thorough:
                statistics |= {name: getattr(torch.cuda, name)(gpu) for name in _TOTALS}
            if thorough and "programs" not in self._host.cannot:
                same = torch.accelerator.memory_stats(gpu)
                same |= {name: getattr(torch.accelerator, name)(gpu) for name in _TOTALS}
                statistics |= {f"accelerator.{name}": same[name] for name in statistics}
        return Snapshot(
            trace,
            segments,
            statistics,
            figures={name: tuple(map(everything.__getitem__, keys)) for name, keys in _WITH_FIGURES.items()},
            access=self._mappings.access_flags(trace),
            not_freed=self._mappings.not_freed(trace, segments),
            listed=listed_segments(gpu, pools) if thorough and "programs" not in self._host.cannot else {},
        )

    def contents(
        self,
        checksums: dict[int, int],
        blocks: dict[int, torch.Tensor],
        pinned: dict[int, torch.Tensor],
        step: int,
        touched: int | None,
    ) -> Contents:
        """The block that the step touched, or else each in turn, is sampled by copies too."""
        samples = {}
        if blocks:
            name = touched if touched is not None and touched in blocks else [*blocks][step % len(blocks)]
            samples[name] = sample(blocks[name], (step + name) * 2654435761 % max(1, len(blocks[name]) // 8))
        return Contents(checksums, samples, {name: host_checksum(block) for name, block in pinned.items()})

    def take_addresses(self) -> list[int]:
        new, self.addresses_seen = addresses[self.addresses_seen :], len(addresses)
        return new

    def take_results(self) -> Results:
        taken = Results(**vars(results))
        vars(results).update(vars(Results()))
        return taken

    def take_side_effects(self) -> list[SideEffectKind]:
        effects, stream_watch.changes = stream_watch.changes, []
        if results.pageable:
            effects.append("pageable")
        if self._other_counts and allocation_counts(self._other_gpu) != self._other_counts:
            effects.append("other_gpu_statistics")
        return effects

    def fail_on_side_effects(self, other_than: list[SideEffectKind]) -> None:
        if new := [effect for effect in self.take_side_effects() if effect not in other_than]:
            raise RuntimeError(f"a side effect that only a later round has: {new[0]}")
        self.take_results()

    def needed_for(self, request: int, reserved_before: int) -> int:
        """What would be reserved, in whole chunks, had the request that has just failed been granted."""
        # Unless torch got as far as tracing the rounded size, allow for the most that rounding adds.
        size = next((size for action, _, size in reversed(read_trace()) if action == "oom"), request * 3 // 2)
        chunk = SMALL_CHUNK if size <= SMALL_CHUNK // 2 else self._large_chunk
        reserved = max(reserved_before, torch.cuda.memory_reserved())  # torch may give up after freeing some
        return reserved + -(-size // chunk) * chunk
