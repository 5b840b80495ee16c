"""Worker side: the allocator's trace, snapshot and statistics, and the driver's word on its chunks."""

from dataclasses import dataclass
from typing import Any

import torch

from gpucts.host import Host
from gpucts_cases.driver import ACCESS, Driver, DriverError

SMALL_CHUNK, LARGE_CHUNK = 2 << 20, 20 << 20
COUNTERS = ("num_ooms", "reserved_bytes.all.peak", "allocated_bytes.all.peak")
TOTALS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
FIGURES = ("current", "peak", "allocated", "freed")
DRIVER_COUNTERS = ("num_device_alloc", "num_device_free")
GAUGES = [
    f"{name}.{pool}"
    for name in (
        *("allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes"),
        *("reserved_bytes", "segment", "inactive_split", "inactive_split_bytes"),
    )
    for pool in ("all", "small_pool", "large_pool")
]


def access(driver: Driver, address: int, card: int | None = None) -> int | None:
    """The access flags at an address, or None where the driver knows of no mapping."""
    try:
        return driver.get_access(address, card)
    except DriverError:
        return None


def restart_trace(**limit: Any) -> None:
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", **limit)


def current_settings() -> dict[str, Any]:
    """Those that a snapshot shows, in the form in which they are set. None is the default."""
    shown = torch.cuda.memory._snapshot()["allocator_settings"]
    return {
        "expandable_segments": shown["expandable_segments"],
        "max_split_size_mb": shown["max_split_size"] >> 20 if 0 < shown["max_split_size"] < 2**60 else None,
        "roundup_power2_divisions": max(shown["roundup_power2_divisions"].values()) or None,
        "garbage_collection_threshold": shown["garbage_collection_threshold"] or None,
    }


@dataclass
class Reservation:
    start: int
    end: int
    chunk: int
    mapped: int = 0


class Snapshots:
    """Streams and pools are reported by the names that `streams` and `pools` give them."""

    def __init__(self, host: Host, streams: list[torch.cuda.Stream], bystander: int) -> None:
        """The `bystander` is the card that is current while statistics are read, or -1."""
        self.streams = {stream.cuda_stream: name for name, stream in enumerate(streams)}
        self.pools: dict[tuple[int, int], int] = {}
        self.card = torch.cuda.current_device()
        self.capacity = torch.cuda.get_device_properties(self.card).total_memory
        self.driver = Driver(host.backend, str(host.library), host.index)
        self.bystander = bystander
        self.statistics = [*COUNTERS, *(f"{name}.current" for name in GAUGES)]
        self.statistics += [*DRIVER_COUNTERS * ("driver call counts" not in host.cannot)]
        self.segments: list[dict[str, Any]] = []
        self.reservations: list[Reservation] = []
        if bystander >= 0:  # a history to lose
            torch.empty(1, device=bystander)
            torch.cuda.empty_cache()
            self._of_bystander = torch.cuda.memory_stats_as_nested_dict(bystander)["allocation"]
        torch.cuda.reset_accumulated_memory_stats()
        torch.cuda.reset_peak_memory_stats()
        restart_trace()

    def read(self, totals: bool = True) -> dict[str, Any]:
        """Each of the totals costs as much as all the statistics, so most steps go without."""
        snapshot = torch.cuda.memory._snapshot()
        restart_trace()
        trace = [
            [event["action"], event.get("addr", 0), event["size"]]
            for event in snapshot["device_traces"][self.card]
            if event["action"] != "snapshot"
        ]
        with torch.cuda.device(self.bystander):
            everything = torch.cuda.memory_stats(self.card)
            statistics = {name: everything[name] for name in self.statistics}
            statistics |= {name: getattr(torch.cuda, name)(self.card) for name in TOTALS * totals}
        self.segments = [self._segment(each) for each in snapshot["segments"] if each["device"] == self.card]
        return {
            "trace": trace,
            "segments": self.segments,
            "statistics": statistics,
            "history": {name: [everything[f"{name}.{figure}"] for figure in FIGURES] for name in GAUGES},
            "access": self._ask_driver(trace) + self._ask_about_freed(trace),
        }

    def bystander_has_changed(self) -> bool:
        statistics = torch.cuda.memory_stats_as_nested_dict
        return self.bystander >= 0 and statistics(self.bystander)["allocation"] != self._of_bystander

    def holds(self, pool: int, span: range) -> bool:
        """As of the last reading."""
        own = (each for each in self.segments if each["pool"] == pool)
        return any(0 <= span.start - each["address"] <= each["size"] - len(span) for each in own)

    def needed(self, request: int, reserved_before: int) -> int:
        """What would be reserved, in whole chunks, had the refused request been granted."""
        trace = torch.cuda.memory._snapshot()["device_traces"][self.card]
        # Unless torch got as far as tracing the rounded size, allow for the most that rounding adds.
        size: int = next(
            (event["size"] for event in trace[::-1] if event["action"] == "oom"), request * 3 // 2
        )
        chunk = SMALL_CHUNK if size <= SMALL_CHUNK // 2 else LARGE_CHUNK
        reserved = max(reserved_before, torch.cuda.memory_reserved())  # torch may give up after freeing some
        return reserved + -(-size // chunk) * chunk

    def _segment(self, segment: dict[str, Any]) -> dict[str, Any]:
        pool = segment["segment_pool_id"]
        return {
            "address": segment["address"],
            "size": segment["total_size"],
            "stream": self.streams.get(segment["stream"], -1),
            "pool": self.pools.get(tuple(pool), -1) if any(pool) else None,
            "large": segment["segment_type"] == "large",
            "expandable": segment["is_expandable"],
            "blocks": [[b["address"], b["size"], b["requested_size"], b["state"]] for b in segment["blocks"]],
        }

    def _ask_driver(self, trace: list[list[Any]]) -> list[list[int | None]]:
        """Each chunk that was ever mapped, and the next, while the reservation lasts."""
        for action, address, size in trace:
            if action in ("segment_map", "segment_unmap"):
                home = self._reservation(address, size)
                home.end = max(home.end, address + size)
                home.mapped += size if action == "segment_map" else -size
                if home.mapped <= 0:
                    self.reservations.remove(home)
        # AMD's HSA layer counts the first byte past a mapping as mapped, so there we ask about the second.
        inside = int(self.driver.backend == "rocm")
        return [
            [address, access(self.driver, address + inside)]
            for each in self.reservations
            for address in range(each.start, each.end + 1, each.chunk)
        ]

    def _ask_about_freed(self, trace: list[list[Any]]) -> list[list[int | None]]:
        """Large classic segments. The driver may have given a small one's place to something of its own."""
        freed = {(address, size) for action, address, size in trace if action == "segment_free"}
        freed -= {(each["address"], each["size"]) for each in self.segments}
        return [
            [address, ACCESS["read-write"]]
            for address, size in sorted(freed)
            if size > SMALL_CHUNK and self.driver.allocation_at(address) == (address, size)
        ]

    def _reservation(self, address: int, size: int) -> Reservation:
        for each in self.reservations:
            if 0 <= address - each.start < self.capacity:
                return each
        chunk = SMALL_CHUNK if size % LARGE_CHUNK else LARGE_CHUNK
        self.reservations.append(Reservation(address, address, chunk))
        return self.reservations[-1]
