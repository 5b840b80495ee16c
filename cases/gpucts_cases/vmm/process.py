"""One process's part in a sequence: it takes steps on the driver, and says what it then finds there."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

from gpucts.host import Host
from gpucts_cases.driver import ACCESS, MINIMUM, OUT_OF_MEMORY, RECOMMENDED, Driver, DriverError
from gpucts_cases.vmm.fence import fence_off
from gpucts_cases.vmm.kernel import KernelCopier, kernel_image
from gpucts_cases.vmm.linux import LinuxStandIn
from gpucts_cases.vmm.patterns import SAMPLE, identify, pattern_bytes

_ACCESS_NAMES = {flags: name for name, flags in ACCESS.items()}
_WATCHED_AT_EACH_END = 3
_HEADROOM = 2**28
"""A driver may keep this much of the memory that it calls free."""


@functools.cache
def open_driver(backend: str, library: str | None, index: int) -> Driver:
    return LinuxStandIn() if backend == "cpu" else Driver(backend, str(library), index)


@functools.cache
def _copier(driver: Driver, library: str, architecture: str) -> KernelCopier:
    return KernelCopier(driver, kernel_image(driver.backend, library, architecture))


class Process:
    def __init__(
        self, host: Host, least_chunk: int, with_peer_card: bool = False, reuse: bool = False
    ) -> None:
        self.host = host
        self.cards = [host.index, int(host.findings["peer_card"])] if with_peer_card else [host.index]
        self.driver = open_driver(host.backend, host.library, host.index)
        granularity = self.driver.granularity()
        self.chunk = -(-least_chunk // granularity) * granularity
        self.fences, self.fenced_bytes = host.backend == "rocm" and not reuse, 0
        self.reservations: dict[str, range] = {}
        self.handles: dict[str, int] = {}
        self.fds: dict[str, int] = {}
        self.mappings: list[range] = []
        self.watched: dict[str, set[int]] = {}
        """By reservation, the chunks in and beside the ranges that steps have named."""

    def take(self, step: dict[str, Any]) -> dict[str, Any]:
        """The step's "result", or else why it was "refused"."""
        try:
            return {"refused": None, "result": self._take(step)}
        except (DriverError, OSError) as error:
            full = isinstance(error, DriverError) and error.status == OUT_OF_MEMORY and self._is_full(step)
            return {"refused": str(error), "card_full": full}

    def _is_full(self, step: dict[str, Any]) -> bool:
        return bool(self.driver.memory_info()[0] < step.get("chunks", 0) * self.chunk + _HEADROOM)

    def _take(self, step: dict[str, Any]) -> Any:
        driver, size = self.driver, int(step.get("chunks", 0) * self.chunk)
        if "at" in step:
            return self._take_at(step, self.reservations[step["reservation"]], size)
        match step["op"]:
            case "granularity":
                return [driver.granularity(option, step["shareable"]) for option in (MINIMUM, RECOMMENDED)]
            case "reserve":
                hint = self.reservations[step["after"]].stop if "after" in step else 0
                start = driver.reserve(size, step.get("alignment", 0), hint)
                self.reservations[step["reservation"]] = range(start, start + size)
                self.watched[step["reservation"]] = set()
                return start
            case "address_free":
                driver.address_free(start := self.reservations[step["reservation"]].start, size)
                self.fenced_bytes += fence_off(start, size) if self.fences else 0
                del self.reservations[step["reservation"]], self.watched[step["reservation"]]
            case "create":
                return self._keep(step, driver.create(size, step["shareable"]))
            case "release":
                driver.release(self.handles.pop(step["handle"]))
            case "properties":
                found = driver.properties(self.handles[step["handle"]])
                return {
                    "type": found.type,
                    "location type": found.location.type,
                    "card": found.location.id - self.host.index,
                    "handle types": found.requestedHandleTypes,
                }
            case "export":
                self.fds[step["fd"]] = fd = driver.export_fd(self.handles[step["handle"]])
                os.fstat(fd)
                return fd
            case "import":
                fd = _stray_fd(step["instead"]) if "instead" in step else self.fds[step["fd"]]
                by_pointer = self.host.findings.get("fd_convention") == "pointer"
                return self._keep(step, driver.import_fd(fd, by_pointer))
            case "close":
                os.close(self.fds.pop(step["fd"]))
        return None

    def _take_at(self, step: dict[str, Any], reservation: range, size: int) -> Any:
        driver, card = self.driver, self.cards[step.get("card", 0)]
        address = reservation.start + int(step["at"] * self.chunk)
        self._watch(step["reservation"], int(step["at"]), int(step["at"] + step.get("chunks", 1)))
        match step["op"]:
            case "map":
                driver.map(address, size, self.handles[step["handle"]], step.get("offset", 0) * self.chunk)
                self.mappings.append(range(address, address + size))
            case "unmap":
                driver.unmap(address, size)
                self.mappings = [m for m in self.mappings if not address <= m.start < address + size]
            case "set_access":
                driver.set_access(address, size, ACCESS[step["access"]], card)
            case "get_access":
                return self._access(address, card)
            case "retain":
                return self._keep(step, driver.retain(address))
            case "read" | "write":
                return self._transfer(step, address, size, card)
        return None

    def _keep(self, step: dict[str, Any], handle: int) -> int:
        self.handles[step["handle"]] = handle
        return handle

    def _transfer(self, step: dict[str, Any], address: int, size: int, card: int) -> list[int | str] | None:
        acting = open_driver(self.host.backend, self.host.library, card)
        if acting is not self.driver:
            acting.make_current()
        means: Driver | KernelCopier = acting
        if step["by"] == "kernel":
            means = _copier(acting, self.host.library, self.host.findings.get("kernel_target", ""))
        found = None
        if step["op"] == "write":
            means.write(address, pattern_bytes(step["pattern"], step["chunks"], self.chunk))
        else:
            data = means.read(address, size)
            found = [identify(data[at : at + self.chunk], 0, self.chunk) for at in range(0, size, self.chunk)]
        if acting is not self.driver:
            self.driver.make_current()
        return found

    def _watch(self, name: str, start: int, end: int) -> None:
        chunks = len(self.reservations[name]) // self.chunk
        around = range(max(start - 1, 0), min(end + 1, chunks))
        self.watched[name].update(around[: _WATCHED_AT_EACH_END + 1], around[-_WATCHED_AT_EACH_END - 1 :])

    def state(self) -> dict[str, dict[int, dict[str, Any]]]:
        """What the driver says of each watched chunk."""
        state: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in self.watched}
        readable = {}
        for name, chunks in self.watched.items():
            for at in sorted(chunks):
                address = self.reservations[name].start + at * self.chunk
                found = state[name][at] = self._inspect(address)
                if found.get("access", ["none"])[0] != "none":
                    readable[address] = found
        self._add_edges(readable)
        return state

    def _inspect(self, address: int) -> dict[str, Any]:
        mapped = any(address in mapping for mapping in self.mappings)
        try:
            if mapped:
                return {"access": [self._access(address, card) for card in self.cards]}
            self.driver.retain(address)  # the one call that is promised to fail on a hole
        except DriverError as error:
            return {"refused": str(error)} if mapped else {"mapped": False}
        return {"mapped": True}

    def _add_edges(self, readable: dict[int, dict[str, Any]]) -> None:
        edges = list(itertools.product(readable, (("head", 0), ("tail", self.chunk - SAMPLE))))
        try:
            samples = self.driver.read_each([address + offset for address, (_, offset) in edges], SAMPLE)
        except DriverError as error:
            for found in readable.values():
                found["refused"] = f"reading the chunks' edges: {error}"
            return
        for (address, (edge, offset)), sample in zip(edges, samples, strict=True):
            readable[address][edge] = identify(sample, offset, self.chunk)

    def _access(self, address: int, card: int) -> str:
        flags = self.driver.get_access(address, card)
        return _ACCESS_NAMES.get(flags, f"flags {flags}")

    def tidy(self) -> str | None:
        """Gives back all that the sequence still holds. Returns the first refusal."""
        for step in list(self._tidying_steps()):
            if refused := self.take(step)["refused"]:
                return f"{step['op']}: {refused}"
        return None

    def _tidying_steps(self) -> Iterator[dict[str, Any]]:
        for name, reservation in self.reservations.items():
            for mapping in self.mappings:
                if mapping.start in reservation:
                    at = (mapping.start - reservation.start) // self.chunk
                    yield {"op": "unmap", "reservation": name, "at": at, "chunks": len(mapping) // self.chunk}
            yield {"op": "address_free", "reservation": name, "chunks": len(reservation) // self.chunk}
        yield from ({"op": "release", "handle": name} for name in self.handles)
        yield from ({"op": "close", "fd": name} for name in self.fds)

    def gauges(self) -> dict[str, int]:
        """What is in use. Linux counts the first two; the last is for the whole card."""
        free, total = self.driver.memory_info()
        with open("/proc/self/statm") as statm:
            address_space = int(statm.read().split()[0]) * os.sysconf("SC_PAGE_SIZE") - self.fenced_bytes
        fds = len(os.listdir("/proc/self/fd"))
        return {"fds": fds, "address space": address_space, "device memory": total - free}


def _stray_fd(kind: str) -> int:
    fd = os.open(os.devnull, os.O_RDWR)
    if kind == "closed":
        os.close(fd)
    return fd
