"""One process's part in a sequence: it takes steps on the driver, and says what it then finds there."""

import functools
import itertools
import os
import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from typing import Any

from gpucts.host import Call, Host
from gpucts_cases.driver import ACCESS, MINIMUM, OUT_OF_MEMORY, RECOMMENDED, Driver, DriverError
from gpucts_cases.kits.worker.descriptors import use_up_descriptors
from gpucts_cases.kits.worker.gauges import ADDRESS_SPACE, DEVICE_MEMORY, held
from gpucts_cases.kits.worker.remote import Fd
from gpucts_cases.vmm.worker.fence import fence_off
from gpucts_cases.vmm.worker.kernel import KernelCopier, kernel_image
from gpucts_cases.vmm.worker.linux import LinuxStandIn
from gpucts_cases.vmm.worker.patterns import SAMPLE, identify, pattern_bytes

_ACCESS_NAMES = {flags: name for name, flags in ACCESS.items()}
_START = attrgetter("start")
_WATCHED_AT_EACH_END = 3
_PAGE = 4096
FEW_MAPPINGS = 16
"""A reservation with more is inspected whole only now and then, and otherwise around the step's range."""
_STEPS_BETWEEN_WHOLE = 150
PASSING_THREAD = 3
"""It is a new one for each step, and has ended by the next."""


@functools.cache
def open_driver(backend: str, library: str | None, index: int) -> Driver:
    return LinuxStandIn() if backend == "cpu" else Driver(backend, str(library), index)


@functools.cache
def _copier(driver: Driver, library: str, architecture: str) -> KernelCopier:
    return KernelCopier(driver, kernel_image(driver.backend, library, architecture))


def _new_thread(number: int, driver: Driver) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=None if driver.backend == "cpu" else driver.make_current)


_lasting_thread = functools.cache(_new_thread)


def _on_thread(number: int, driver: Driver, action: Callable[[], Any]) -> Any:
    if number != PASSING_THREAD:
        return _lasting_thread(number, driver).submit(action).result() if number else action()
    with _new_thread(number, driver) as thread:
        task, done = thread.submit(threading.get_native_id).result(), thread.submit(action)
    # A join returns early. The next thread would then take a new stack and heap, which looks like a leak.
    while os.path.exists(f"/proc/self/task/{task}"):
        os.sched_yield()
    return done.result()


class Process:
    def __init__(self, call: Call, host: Host) -> None:
        self.host = host
        self.begin(call)

    def begin(self, call: Call) -> None:
        """Only while it holds nothing."""
        host = self.host
        if "first_fd" in call:
            use_up_descriptors(call["first_fd"], len(call["steps"]))
        with_peer_card = any(step.get("card") for step in call["steps"])
        self.cards = [host.index, int(host.findings["peer_card"])] if with_peer_card else [host.index]
        self.keeps_reservations = call.get("keeps_reservations", False)
        self.driver = open_driver(host.backend, host.library, host.index)
        granularity = self.driver.granularity()
        self.chunk = -(-call["least_chunk"] // granularity) * granularity
        self.fences, self.fenced_bytes = host.backend == "rocm" and not call.keys() & {"reuse", "rivals"}, 0
        self.reservations: dict[str, range] = {}
        self.handles: dict[str, int] = {}
        self.fds: dict[str, int] = {}
        self.mappings: dict[range, dict[int, str]] = {}
        """The access that each card was granted."""
        self.ranges: list[range] = []
        """The same mappings, in order."""
        self.access_refused = False
        self.watched: dict[str, set[int]] = {}
        """By reservation, the chunks in and beside the ranges that steps have named."""
        self.latest: set[int] = set()
        self.looks = itertools.count(1)

    def take(self, step: dict[str, Any]) -> dict[str, Any]:
        """The step's "result", or else why it was "refused"."""
        try:
            result = _on_thread(step.get("thread", 0), self.driver, lambda: self._take(step))
            return {"refused": None, "result": result}
        except (DriverError, OSError) as error:
            self.access_refused |= step["op"] == "set_access"
            return {"refused": _refusal(error)}

    def set_chunk(self, size: int) -> None:
        """Only while it holds nothing."""
        self.chunk = size

    def give(self, name: str) -> Fd:
        return Fd(self.fds[name])

    def accept(self, name: str, fd: int) -> None:
        self.fds[name] = int(fd)

    def _take(self, step: dict[str, Any]) -> Any:
        driver, size = self.driver, int(step.get("chunks", 0) * self.chunk)
        if "at" in step:
            return self._take_at(step, self.reservations[step["reservation"]], size)
        match step["op"]:
            case "granularity":
                return [driver.granularity(option, step["shareable"]) for option in (MINIMUM, RECOMMENDED)]
            case "reserve":
                hint = self.reservations[step["after"]].stop if "after" in step else 0
                hint, alignment = max(0, hint - step.get("back", 0) * self.chunk), step.get("alignment", 0)
                start = driver.reserve(size, alignment, hint - hint % (alignment or 1))  # or CUDA refuses it
                self.reservations[step["reservation"]] = range(start, start + size)
                self.watched[step["reservation"]] = set()
                return start
            case "address_free":
                if not self.keeps_reservations:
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
            case "turn_over":
                return self._turn_over(step["times"])
        return None

    def _turn_over(self, times: int) -> list[str]:
        """Short-lived chunks come and go. It ends when one gets what is still in use, and names that."""
        driver, size = self.driver, self.chunk
        handles = {value: name for name, value in self.handles.items()}
        for _ in range(times):
            handle, start = driver.create(size), driver.reserve(size)
            taken = [name for name, own in self.reservations.items() if own.start - size < start < own.stop]
            if taken or handle in handles:
                return taken or [handles[handle]]
            driver.map(start, size, handle)
            driver.unmap(start, size)
            driver.release(handle)
            driver.address_free(start, size)
        return []

    def _take_at(self, step: dict[str, Any], reservation: range, size: int) -> Any:
        driver, card = self.driver, self.cards[step.get("card", 0)]
        address = reservation.start + int(step["at"] * self.chunk)
        self._watch(step["reservation"], int(step["at"]), int(step["at"] + step.get("chunks", 1)))
        match step["op"]:
            case "map":
                driver.map(address, size, self.handles[step["handle"]], step.get("offset", 0) * self.chunk)
                if (mapping := range(address, address + size)) not in self.mappings:
                    insort(self.ranges, mapping, key=_START)
                self.mappings[mapping] = {}
            case "unmap":
                driver.unmap(address, size)
                for mapping in self._overlapping(address, size):
                    del self.mappings[mapping]
                    self.ranges.remove(mapping)
            case "set_access":
                driver.set_access(address, size, ACCESS[step["access"]], card)
                for mapping in self._overlapping(address, size):
                    self.mappings[mapping][card] = step["access"]
            case "get_access":
                return self._access(address, card)
            case "retain":
                return self._keep(step, driver.retain(address))
            case "trespass":
                return self._trespass(address, step["to"])
            case "read" | "write":
                granted = [self.mappings[each].get(card, "") for each in self._overlapping(address, size)]
                if not self.access_refused or all(step["op"] in access for access in granted):
                    return self._transfer(step, address, size, card)
        return None

    def _trespass(self, address: int, to: str) -> str:
        """At the chunk's first page and at its last, and across either edge from a neighbour that may."""
        end = address + self.chunk
        copies = [(address, bytes(_PAGE)), (end - _PAGE, bytes(_PAGE))]
        if self._is_writable(before := address - SAMPLE):
            copies.append((before, self.driver.read(before, SAMPLE) + bytes(SAMPLE)))
        if self._is_writable(end):
            copies.append((end - SAMPLE, bytes(SAMPLE) + self.driver.read(end, SAMPLE)))
        for start, data in copies:
            with suppress(DriverError):
                self.driver.write(start, data) if to == "write" else self.driver.read(start, len(data))
                return "it succeeded"
        return "refused"

    def _is_writable(self, address: int) -> bool:
        rights = (self.mappings[each].get(self.host.index) for each in self._overlapping(address, 1))
        return "read-write" in rights

    def _overlapping(self, address: int, size: int) -> list[range]:
        """Misuse that was accepted may have left mappings that overlap each other."""
        first = max(bisect_left(self.ranges, address, key=_START) - 2, 0)
        nearby = self.ranges[first : bisect_left(self.ranges, address + size, key=_START)]
        return [each for each in nearby if address < each.stop]

    def _keep(self, step: dict[str, Any], handle: int) -> int:
        if "handle" in step:
            self.handles[step["handle"]] = handle
        else:  # a reference that is never released
            self.host.retire()
        return handle

    def _transfer(self, step: dict[str, Any], address: int, size: int, card: int) -> list[int | str] | None:
        acting = open_driver(self.host.backend, self.host.library, card)
        if acting is not self.driver:
            acting.make_current()
        means: Driver | KernelCopier = acting
        if step["by"] == "kernel":
            means = _copier(acting, self.host.library, self.host.findings.get("kernel_target", ""))
        cuts = {cut, self.chunk - cut, min(self.chunk + cut, size)} if (cut := step.get("cut")) else ()
        found, pieces = None, list(itertools.pairwise(sorted({0, *cuts, size})))
        if step.get("brief"):  # nobody looks at the contents, and whole chunks would take most of the time
            means.write(address, bytes(_PAGE)) if step["op"] == "write" else means.read(address, _PAGE)
        elif step["op"] == "write":
            data = pattern_bytes(step["pattern"], step["chunks"], self.chunk)
            for start, end in pieces:
                means.write(address + start, data[start:end])
        else:
            data = b"".join(means.read(address + start, end - start) for start, end in pieces)
            found = [identify(data[at : at + self.chunk], 0, self.chunk) for at in range(0, size, self.chunk)]
        if acting is not self.driver:
            self.driver.make_current()
        return found

    def _watch(self, name: str, start: int, end: int) -> None:
        chunks = len(self.reservations[name]) // self.chunk
        around = range(max(start - 1, 0), min(end + 1, chunks))
        self.latest = {*around[: _WATCHED_AT_EACH_END + 1], *around[-_WATCHED_AT_EACH_END - 1 :]}
        self.watched[name] |= self.latest

    def state(self, whole: bool = False) -> dict[str, dict[int, dict[str, Any]]]:
        """What the driver says of each watched chunk."""
        state: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in self.watched}
        readable, whole = {}, whole or not next(self.looks) % _STEPS_BETWEEN_WHOLE
        for name, chunks in self.watched.items():
            reserved = self.reservations[name]
            few = whole or len(self._overlapping(reserved.start, len(reserved))) <= FEW_MAPPINGS
            for at in sorted(chunks if few else chunks & self.latest):
                found = state[name][at] = self._inspect(address := reserved.start + at * self.chunk)
                if found.get("access", ["none"])[0] != "none":
                    readable[address] = found
        self.latest = set()
        self._add_edges(readable)
        return state

    def _inspect(self, address: int) -> dict[str, Any]:
        mapped = self._overlapping(address, 1)
        try:
            if mapped:
                return {"access": [self._access(address, card) for card in self.cards]}
            self.driver.retain(address)  # the one call that is promised to fail on a hole
        except DriverError as error:
            return {"refused": _refusal(error)} if mapped else {"mapped": False}
        return {"mapped": True}

    def _add_edges(self, readable: dict[int, dict[str, Any]]) -> None:
        edges = list(itertools.product(readable, (("head", 0), ("tail", self.chunk - SAMPLE))))
        try:
            samples = self.driver.read_each([address + offset for address, (_, offset) in edges], SAMPLE)
        except DriverError as error:
            for found in readable.values():
                found["refused"] = f"reading the chunks' edges: {_refusal(error)}"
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
        free, total = self.driver.memory_info()
        own = held()
        return own | {ADDRESS_SPACE: own[ADDRESS_SPACE] - self.fenced_bytes, DEVICE_MEMORY: total - free}


def _refusal(error: Exception) -> str:
    """Whether the card had room is for the harness to find out."""
    if isinstance(error, DriverError) and error.status == OUT_OF_MEMORY:
        raise error
    return str(error)


def _stray_fd(kind: str) -> int:
    fd = os.open(os.devnull, os.O_RDWR)
    if kind == "closed":
        os.close(fd)
    return fd
