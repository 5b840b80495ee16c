"""The state machine. Hypothesis orders the rules; one drawn seed settles their sizes and places."""

from collections.abc import Callable, Iterable
from random import Random
from typing import ClassVar

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from gpucts.host import Call
from gpucts.search import Planner
from gpucts_cases.driver import ACCESS
from gpucts_cases.vmm.patterns import PATTERNS
from gpucts_cases.vmm.script import GRANULE, TORCH_CHUNK, Script
from gpucts_reference.vmm import Mapping, Memory

_SIZES = (1, 1, 1, 2, 2, 3, 5)
_MOST_RESERVATIONS = 3
_MOST_MAPPINGS = 8
_LONGEST_TRANSFER = 4
_FOUR_GIB = 2**32 // TORCH_CHUNK


def _allowed(feature: str) -> Callable[["Steps"], bool]:
    return lambda machine: feature in machine.features


class Steps(Planner):
    """A rule that finds nothing to act on does nothing, or first makes what it needs."""

    features: ClassVar[frozenset[str]] = frozenset()
    """Any of: retain, sharing, two processes, exit, kernels, peer."""
    gauges: ClassVar[list[str]] = []

    def __init__(self) -> None:
        super().__init__()
        self.random, self.script = Random(0), Script()

    def call(self) -> Call:
        for name, mapping in list(self.script.model.mappings()):  # between steps, only the edges are read
            if mapping.access[0] != "none" and len(mapping.handle.memory.patterns) == mapping.chunks:
                self.script.read(name, mapping.at, mapping.chunks, self.means(0))
        if self.gauges:  # small chunks would drown in the heap's own growth
            return self.script.call(gauges=self.gauges) | {"least_chunk": TORCH_CHUNK}
        return self.script.call()

    @initialize(seed=st.integers(0, 2**64))
    def begin(self, seed: int) -> None:
        self.random = Random(seed)
        least_chunk = TORCH_CHUNK if self.chance(0.15) else GRANULE
        self.script = Script(least_chunk, first_pattern=self.random.randrange(PATTERNS // 2))
        self.grow()
        if "sharing" in self.features:  # Hypothesis may switch any rule off for an example
            self.export()

    # Choices

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def some(self, names: Iterable[str]) -> str | None:
        choices = list(names)
        return self.random.choice(choices) if choices else None

    def process(self) -> int:
        return self.random.randrange(2) if "two processes" in self.features else 0

    def card(self) -> int:
        return self.random.randrange(2) if "peer" in self.features else 0

    def means(self, card: int) -> str:
        # The driver may give a copy to either card, so only a kernel surely acts for the peer.
        return "kernel" if card or ("kernels" in self.features and self.chance(0.7)) else "copy"

    def mapping(self) -> tuple[str, Mapping]:
        if not any(self.script.model.mappings()):
            self.place(self.new_handle(self.process()))
        return self.random.choice(list(self.script.model.mappings()))

    def interior(self) -> tuple[str, float]:
        name, mapping = self.mapping()
        within_chunk = self.random.choice([0, 0, 0.5, 1 - 2**-30])  # the last stands for the last byte
        return name, self.random.randrange(mapping.at, mapping.end) + within_chunk

    def own_reservations(self, process: int) -> list[str]:
        return [name for name, held in self.script.model.reservations.items() if held.process == process]

    # Actions

    def new_handle(self, process: int) -> str:
        shareable = "sharing" in self.features and self.chance(0.6)
        return self.script.create(self.random.choice(_SIZES), process, shareable)

    def new_reservation(self, process: int, least: int = 1) -> str:
        if len(own := self.own_reservations(process)) >= _MOST_RESERVATIONS:
            self.vacate(own.pop(self.random.randrange(len(own))))
        chunks = max(least, self.random.choice([1, 4, 7, 8, 12, 12, 2 * _FOUR_GIB + 3]))
        if own and self.chance(0.3):
            return self.script.reserve(chunks, process, after=self.random.choice(own))
        if self.chance(0.3):
            return self.script.reserve(chunks, process, alignment=2 ** self.random.randint(21, 30))
        return self.script.reserve(chunks, process)

    def vacate(self, reservation: str) -> None:
        mappings = self.script.model.reservations[reservation].mappings
        for mapping in self.random.sample(mappings, len(mappings)):
            self.script.unmap(reservation, mapping.at)
        self.script.address_free(reservation)

    def free_places(self, process: int, chunks: int) -> list[tuple[str, int]]:
        """Beside a mapping, a chunk away from one, where one was, at either end, and across 4 GiB."""
        places = []
        for name in self.own_reservations(process):
            held = self.script.model.reservations[name]
            starts = [0, held.chunks - chunks, _FOUR_GIB - 1, *(former.at for former in held.former[-3:])]
            for mapping in held.mappings:
                starts += [mapping.end, mapping.end, mapping.end + 1, mapping.at - chunks]
            places += [
                (name, at) for at in starts if 0 <= at <= held.chunks - chunks and not held.within(at, chunks)
            ]
        return places

    def place(self, handle: str) -> None:
        """Maps the handle, and mostly puts the mapping to use."""
        script, held = self.script, self.script.model.handles[handle]
        if len(list(script.model.mappings())) >= _MOST_MAPPINGS:
            self.unmap()
        chunks = held.memory.chunks
        places = self.free_places(held.process, chunks) or [(self.new_reservation(held.process, chunks), 0)]
        name, at = self.random.choice(places)
        script.map(name, at, handle)
        if self.chance(0.85):
            script.set_access(
                name, at, chunks, "read" if held.memory.patterns and self.chance(0.3) else "read-write"
            )
            if not held.memory.patterns:
                script.write(name, at, chunks, self.means(0))

    def drop_references(self, memory: Memory, process: int) -> None:
        for name, mapping in list(self.script.model.mappings()):
            if mapping.handle.memory is memory and mapping.handle.process == process:
                self.script.unmap(name, mapping.at)
        for name, handle in list(self.script.model.handles.items()):
            if handle.memory is memory and handle.process == process:
                self.script.release(name)

    def transfer(self, op: str) -> None:
        """Reads or writes a range that starts in some mapping and may run on into its neighbours."""
        (name, mapping), card = self.mapping(), self.card()
        at = self.random.randrange(mapping.at, mapping.end)
        step = {"op": op, "process": mapping.handle.process, "reservation": name, "at": at, "card": card}
        if mapping.access[card] == "none":
            self.script.set_access(name, mapping.at, mapping.chunks, "read-write", card)
        if sizes := [n for n in range(1, _LONGEST_TRANSFER + 1) if self.script.allows(step | {"chunks": n})]:
            take = self.script.read if op == "read" else self.script.write
            take(name, at, max(self.random.choices(sizes, k=2)), self.means(card), card)

    # Rules

    @rule()
    def reserve(self) -> None:
        self.new_reservation(self.process())

    @rule()
    def grow(self) -> None:
        for _ in range(self.random.randint(1, 3)):
            self.place(handle := self.new_handle(self.process()))
            if self.chance(0.4):
                self.script.release(handle)

    @rule()
    def map(self) -> None:
        self.place(self.some(self.script.model.handles) or self.new_handle(self.process()))

    @rule()
    def unmap(self) -> None:
        name, mapping = self.mapping()
        self.script.unmap(name, mapping.at)

    @rule()
    def release(self) -> None:
        self.script.release(self.some(self.script.model.handles) or self.new_handle(self.process()))

    @rule()
    def set_access(self) -> None:
        for _ in range(self.random.randint(1, 3)):
            name, first = self.mapping()
            end, held = first.end, self.script.model.reservations[name]
            while (following := held.mapping_at(end)) and self.chance(0.6):
                end = following.end
            self.script.set_access(
                name, first.at, end - first.at, self.random.choice(list(ACCESS)), self.card()
            )

    @rule()
    def write(self) -> None:
        self.transfer("write")

    @rule()
    def read(self) -> None:
        self.transfer("read")

    @rule()
    def query(self) -> None:
        self.script.get_access(*self.interior())
        if handle := self.some(self.script.model.handles):
            self.script.properties(handle)
        else:
            self.script.add("granularity", self.process(), shareable="sharing" in self.features)

    @precondition(_allowed("retain"))
    @rule()
    def retain(self) -> None:
        handle = self.script.retain(*self.interior())
        if self.chance(0.4):
            self.script.release(handle)

    @precondition(_allowed("sharing"))
    @rule()
    def export(self) -> None:
        """One handle, or a run of equal ones as torch shares them. Imports follow in any order."""
        held = self.script.model.handles
        shareable = [name for name in held if held[name].memory.shareable and not held[name].imported]
        if shareable and self.chance(0.7):
            handles = [self.random.choice(shareable)]
        else:
            process, chunks = self.process(), self.random.choice(_SIZES)
            handles = [
                self.script.create(chunks, process, shareable=True) for _ in range(self.random.randint(1, 3))
            ]
            for handle in handles:
                self.place(handle)
        fds = [self.hand_over(handle) for handle in handles]
        for fd in self.random.sample(fds, len(fds)):
            if self.chance(0.7):
                self.take_up(fd)

    def hand_over(self, handle: str) -> str:
        held, fd = self.script.model.handles[handle], self.script.export(handle)
        if "two processes" in self.features and self.chance(0.8):
            fd, original = self.script.send(fd), fd
            if self.chance(0.5):
                self.script.close(original)
        if self.chance(0.3):
            self.drop_references(held.memory, held.process)
        return fd

    @precondition(_allowed("sharing"))
    @rule()
    def import_(self) -> None:
        if fd := self.some(self.script.model.fds):
            self.take_up(fd)

    def take_up(self, fd: str) -> None:
        handle = self.script.import_(fd)
        if self.chance(0.4):
            self.script.close(fd)
        if self.chance(0.85):
            self.place(handle)

    @precondition(_allowed("exit"))
    @rule()
    def exit(self) -> None:
        # Once at most, since another second process is dear.
        if self.script.model.created_by_second and all(step["op"] != "exit" for step in self.script.steps):
            self.script.exit()


def planner(*features: str, gauges: Iterable[str] = ()) -> type[Steps]:
    return type("Steps", (Steps,), {"features": frozenset(features), "gauges": list(gauges)})
