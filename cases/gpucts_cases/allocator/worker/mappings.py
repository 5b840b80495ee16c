"""Asks the driver about the memory that torch's trace says it has mapped, unmapped or freed."""

from dataclasses import dataclass

import torch

from gpucts.host import Host
from gpucts_cases.driver import Driver, DriverError
from gpucts_cases.kits.worker.gpu import segment_kinds
from gpucts_reference.allocator import SMALL_CHUNK
from gpucts_reference.allocator.observation import PeerView, Segment, TraceEvent
from gpucts_reference.allocator.spans import Span


def driver_of(host: Host) -> Driver:
    return Driver(host.backend, str(host.library), host.index)


def access(driver: Driver, address: int, gpu: int | None = None) -> int | None:
    """The access flags at an address, or None where the driver knows of no mapping."""
    try:
        return driver.get_access(address, gpu)
    except DriverError:
        return None


def chunk_access(driver: Driver, start: int) -> int | None:
    """AMD's HSA layer counts the first byte past a mapping as mapped, so there we ask about the second."""
    return access(driver, start + 1 if driver.backend == "rocm" else start)


def view_from_peer(driver: Driver, block: torch.Tensor, source: torch.Tensor) -> PeerView:
    """`source` lies on the second GPU."""
    if (kinds := segment_kinds()) != [True]:
        return PeerView(kinds, [], on_own_gpus=True)
    flags = [access(driver, block.data_ptr() + offset, source.device.index) for offset in (0, len(block) - 1)]
    # The handles are not released: some HIP releases take no reference, and would free the memory.
    homes = [driver.properties(driver.retain(each.data_ptr())).location.id for each in (block, source)]
    return PeerView(kinds, flags, on_own_gpus=homes == [block.device.index, source.device.index])


@dataclass
class Reservation:
    start: int
    end: int
    chunk: int
    mapped: int = 0


class Mappings:
    def __init__(self, driver: Driver, capacity: int, large_chunk: int) -> None:
        self._driver, self._capacity, self._large_chunk = driver, capacity, large_chunk
        self._reservations: list[Reservation] = []

    def access_flags(self, trace: list[TraceEvent]) -> dict[int, int | None]:
        """At each chunk that was ever mapped, and the next, while the reservation lasts."""
        for action, address, size in trace:
            if action in ("segment_map", "segment_unmap"):
                home = self._reservation(address, size)
                home.end = max(home.end, address + size)
                home.mapped += size if action == "segment_map" else -size
                if home.mapped <= 0:
                    self._reservations.remove(home)
        return {
            address: chunk_access(self._driver, address)
            for each in self._reservations
            for address in range(each.start, each.end + 1, each.chunk)
        }

    def not_freed(self, trace: list[TraceEvent], segments: list[Segment]) -> list[Span]:
        """Large classic segments. The driver may have given a small one's place to something of its own."""
        freed = {(address, size) for action, address, size in trace if action == "segment_free"}
        freed -= {(each.address, each.size) for each in segments}
        return [
            (address, address + size)
            for address, size in sorted(freed)
            if size > SMALL_CHUNK and self._driver.allocation_at(address) == (address, size)
        ]

    def _reservation(self, address: int, size: int) -> Reservation:
        for each in self._reservations:
            if 0 <= address - each.start < self._capacity:
                return each
        chunk = SMALL_CHUNK if size % self._large_chunk else self._large_chunk
        self._reservations.append(Reservation(address, address, chunk))
        return self._reservations[-1]
