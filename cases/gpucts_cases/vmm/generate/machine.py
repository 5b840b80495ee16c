"""The state machine. Hypothesis orders the rules; one drawn seed settles their sizes and places."""

from collections.abc import Callable, Iterable
from random import Random
from typing import ClassVar

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from gpucts.host import Call
from gpucts.search import Planner
from gpucts_cases.driver import ACCESS
from gpucts_cases.kits.steps.threads import NEW_THREAD
from gpucts_cases.vmm.calls import GRANULE, TORCH_CHUNK
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.steps.handles import Granularity
from gpucts_cases.vmm.steps.sharing import Exit
from gpucts_cases.vmm.worker.patterns import PATTERNS
from gpucts_reference.vmm.model import Mapping, Memory

_SIZES: tuple[int, ...] = (1, 1, 1, 2, 2, 3, 5)
_WIDE_SIZES = (1, 1, 2, 3, 9, 17, 33)
_WIDE_CHUNKS = (TORCH_CHUNK, TORCH_CHUNK + 1, TORCH_CHUNK + 1, 2**16 + 1, 3 * 2**19)
"""Rounded up to a small granule, most are no multiple of a larger page."""
_MOST_RESERVATIONS = 3
_MOST_MAPPINGS = 8
_LONGEST_TRANSFER = 5
_FOUR_GIB = 2**32 // TORCH_CHUNK


def _allowed(feature: str) -> Callable[["SequencePlanner"], bool]:
    return lambda machine: feature in machine.features


class SequencePlanner(Planner):
    """A rule that finds nothing to act on does nothing, or first makes what it needs."""

    features: ClassVar[set[str]]
    """Any of: retain, sharing, two processes, exit, kernels, peer, threads, denials, wide, revisits."""
    gauges: ClassVar[list[str]]

    def __init__(self) -> None:
        super().__init__()
        self.random, self.builder, self.sizes = Random(0), Builder(), _SIZES

    def call(self) -> Call:
        for name, mapping in list(self.builder.model.mappings()):  # between steps, only the edges are read
            written = len(mapping.handle.memory.patterns) == mapping.chunks <= _LONGEST_TRANSFER
            if mapping.access[0] != "none" and written:
                self.builder.read(name, mapping.at, mapping.chunks, self.means())
        if self.gauges:  # small chunks would drown in the heap's own growth
            return self.builder.call(gauges=self.gauges) | {"least_chunk": TORCH_CHUNK}
        return self.builder.call()

    @initialize(seed=st.integers(0, 2**64))
    def begin(self, seed: int) -> None:
        self.random = Random(seed)
        least_chunk = TORCH_CHUNK if self.chance(0.15) else GRANULE
        if "wide" in self.features:
            least_chunk, self.sizes = self.random.choice(_WIDE_CHUNKS), _WIDE_SIZES
        self.builder = Builder(least_chunk, first_pattern=self.random.randrange(PATTERNS // 2))
        if self.chance(0.3):  # as in torch
            self.sizes = (self.random.choice(_SIZES),)
        self.grow()
        if "sharing" in self.features:  # Hypothesis may switch any rule off for an example
            self.export()

    # Choices

    def chance(self, probability: float) -> bool:
        if "threads" in self.features and self.random.random() < 0.2:  # so, also between two steps of a rule
            self.builder.thread = self.random.randint(0, NEW_THREAD)
        return self.random.random() < probability

    def some(self, names: Iterable[str]) -> str | None:
        choices = list(names)
        return self.random.choice(choices) if choices else None

    def process(self) -> int:
        return self.random.randrange(2) if "two processes" in self.features else 0

    def peer(self) -> bool:
        return "peer" in self.features and self.random.randrange(2) == 1

    def means(self, peer: bool = False) -> str:
        # The driver may give a copy to either GPU, so only a kernel surely acts for the peer.
        return "kernel" if peer or ("kernels" in self.features and self.chance(0.7)) else "copy"

    def mapping(self) -> tuple[str, Mapping]:
        if not any(self.builder.model.mappings()):
            self.place(self.new_handle(self.process()))
        return self.random.choice(list(self.builder.model.mappings()))

    def interior(self) -> tuple[str, float]:
        name, mapping = self.mapping()
        within_chunk = self.random.choice([0, 0, 0.5, 1 - 2**-30])  # the last stands for the last byte
        return name, self.random.randrange(mapping.at, mapping.end) + within_chunk

    def own_reservations(self, process: int) -> list[str]:
        return [name for name, held in self.builder.model.reservations.items() if held.process == process]

    # Actions

    def new_handle(self, process: int) -> str:
        shareable = "sharing" in self.features and self.chance(0.6)
        return self.builder.create(self.random.choice(self.sizes), process, shareable)

    def new_reservation(self, process: int, least: int = 1) -> str:
        if len(own := self.own_reservations(process)) >= _MOST_RESERVATIONS:
            self.vacate(own.pop(self.random.randrange(len(own))))
        chunks = max(least, self.random.choice([1, 4, 7, 8, 12, 12, 2 * _FOUR_GIB + 3]))
        if own and self.chance(0.3):
            return self.builder.reserve(chunks, process, after=self.random.choice(own))
        if self.chance(0.7 if "wide" in self.features else 0.3):
            return self.builder.reserve(chunks, process, alignment=2 ** self.random.randint(21, 30))
        return self.builder.reserve(chunks, process)

    def vacate(self, reservation: str) -> None:
        mappings = self.builder.model.reservations[reservation].mappings
        for mapping in self.random.sample(mappings, len(mappings)):
            self.builder.unmap(reservation, mapping.at)
        self.builder.address_free(reservation)

    def free_places(self, process: int, chunks: int) -> list[tuple[str, int]]:
        """Returns places beside or near a mapping, where one was, at either end and across 4 GiB."""
        places = []
        for name in self.own_reservations(process):
            held = self.builder.model.reservations[name]
            starts = [0, held.chunks - chunks, _FOUR_GIB - 1, *(former.at for former in held.former[-3:])]
            for mapping in held.mappings:
                starts += [mapping.end, mapping.end, mapping.end + 1, mapping.at - chunks]
            places += [
                (name, at) for at in starts if 0 <= at <= held.chunks - chunks and not held.within(at, chunks)
            ]
        return places

    def place(self, handle: str) -> None:
        """Maps the handle, and mostly puts the mapping to use."""
        builder, held = self.builder, self.builder.model.handles[handle]
        if len(list(builder.model.mappings())) >= _MOST_MAPPINGS:
            self.unmap()
        chunks = held.memory.chunks
        places = self.free_places(held.process, chunks) or [(self.new_reservation(held.process, chunks), 0)]
        name, at = self.random.choice(places)
        builder.map(name, at, handle)
        if self.chance(0.85):
            read_only = held.memory.patterns and self.chance(0.3)
            builder.set_access(name, at, chunks, "read" if read_only else "read-write")
            if not held.memory.patterns and chunks <= _LONGEST_TRANSFER:
                builder.write(name, at, chunks, self.means())
            elif not held.memory.patterns:
                for end in at, at + chunks - 1:
                    builder.write(name, end, 1, self.means())

    def drop_references(self, memory: Memory, process: int) -> None:
        for name, mapping in list(self.builder.model.mappings()):
            if mapping.handle.memory is memory and mapping.handle.process == process:
                self.builder.unmap(name, mapping.at)
        for name, handle in list(self.builder.model.handles.items()):
            if handle.memory is memory and handle.process == process:
                self.builder.release(name)

    def transfer(self, op: str) -> None:
        """Reads or writes a range that starts in some mapping and may run on into its neighbours."""
        (name, mapping), peer = self.mapping(), self.peer()
        at = self.random.randrange(mapping.at, mapping.end)
        if mapping.access[peer] == "none":
            self.builder.set_access(name, mapping.at, mapping.chunks, "read-write", peer)
        if sizes := [
            n for n in range(1, _LONGEST_TRANSFER + 1) if self.builder.can_transfer(op, name, at, n, peer)
        ]:
            take = self.builder.read if op == "read" else self.builder.write
            self.builder.cut = self.random.choice([0, 0, *map(self.random.randint, (1, 1), (64, 4095))])
            take(name, at, max(self.random.choices(sizes, k=2)), self.means(peer), peer)
            self.builder.cut = 0

    # Rules

    @rule()
    def reserve(self) -> None:
        self.new_reservation(self.process())

    @rule()
    def grow(self) -> None:
        for _ in range(self.random.randint(1, 3)):
            self.place(handle := self.new_handle(self.process()))
            if self.chance(0.4):
                self.builder.release(handle)

    @rule()
    def map(self) -> None:
        self.place(self.some(self.builder.model.handles) or self.new_handle(self.process()))

    @rule()
    def unmap(self) -> None:
        name, mapping = self.mapping()
        self.builder.unmap(name, mapping.at)

    @rule()
    def release(self) -> None:
        self.builder.release(self.some(self.builder.model.handles) or self.new_handle(self.process()))

    @rule()
    def set_access(self) -> None:
        for _ in range(self.random.randint(1, 3)):
            name, first = self.mapping()
            end, held = first.end, self.builder.model.reservations[name]
            while (following := held.mapping_at(end)) and self.chance(0.6):
                end = following.end
            access = self.random.choice(list(ACCESS))
            self.builder.set_access(name, first.at, end - first.at, access, self.peer())

    @rule()
    def write(self) -> None:
        self.transfer("write")

    @rule()
    def read(self) -> None:
        self.transfer("read")

    @rule()
    def query(self) -> None:
        self.builder.get_access(*self.interior())
        if handle := self.some(self.builder.model.handles):
            self.builder.properties(handle)
        else:
            self.builder.add(Granularity, self.process(), shareable="sharing" in self.features)

    @invariant()
    def expect_access_denied(self) -> None:
        """After each rule, tries a few of the chunks that are mapped or were, at either end or inside."""
        held = self.builder.model.reservations
        places = [(name, each) for name in held for each in (*held[name].mappings, *held[name].former[-2:])]
        for name, mapping in (
            self.random.sample(places, min(len(places), 4)) if "denials" in self.features else ()
        ):
            at = self.random.choice(
                [mapping.at, mapping.end - 1, self.random.randrange(mapping.at, mapping.end)]
            )
            for to in "read", "write":
                self.builder.expect_access_denied(name, at, to)

    @precondition(_allowed("threads"))
    @rule()
    def redo(self) -> None:
        """A thread repeats its last step after another has undone it, so a cache of it is stale."""
        (name, mapping), builder = self.mapping(), self.builder
        first, second = self.random.sample(range(3), 2)
        access, other = self.random.sample(list(ACCESS), 2)
        for builder.thread, granted in (first, access), (second, other), (first, access):
            builder.set_access(name, mapping.at, mapping.chunks, granted)

    @precondition(lambda machine: bool({"revisits", "threads"} & machine.features))
    @rule()
    def ask_again(self) -> None:
        """Repeats queries and copies before and after a change of access or of memory, on any thread."""
        (name, mapping), builder = self.mapping(), self.builder
        at = self.random.randrange(mapping.at, mapping.end)
        asking, changing = self.random.sample(range(3), 2) if "threads" in self.features else (0, 0)
        builder.thread = asking
        self.ask(name, at)
        builder.thread, access = changing, self.random.choice([*ACCESS, "read-write"])
        if self.random.random() < 0.3:
            builder.set_access(name, mapping.at, mapping.chunks, access)
        else:
            builder.unmap(name, mapping.at)
            handle = builder.create(mapping.chunks, mapping.handle.process, "sharing" in self.features)
            builder.attach(name, mapping.at, handle)
            builder.write(name, at)
            builder.set_access(name, mapping.at, mapping.chunks, access)
            if self.random.random() < 0.5:
                builder.release(handle)
        builder.thread = asking
        self.ask(name, at)

    @precondition(_allowed("revisits"))
    @rule()
    def grant_again(self) -> None:
        """Sets the same access over a run of mappings, before and after one of them has changed."""
        builder, process, chunks = self.builder, self.process(), self.random.choice(self.sizes)
        name = self.new_reservation(process, 3 * chunks)
        for place in range(3):
            builder.map(name, place * chunks, handle := builder.create(chunks, process))
            builder.release(handle)
        access = self.random.choice(["read", "read-write"])
        builder.set_access(name, 0, 3 * chunks, access)
        for at in self.random.sample(range(0, 3 * chunks, chunks), 2):
            if self.chance(0.6):
                builder.unmap(name, at)
                builder.map(name, at, handle := builder.create(chunks, process))
                builder.release(handle)
            else:
                builder.set_access(name, at, chunks, "none")
            builder.set_access(name, 0, 3 * chunks, access)
        self.vacate(name)

    def ask(self, reservation: str, at: int) -> None:
        """Queries and copies at one chunk. A retained handle must do all that the first one did."""
        self.builder.get_access(reservation, at)
        for op, copy in ("read", self.builder.read), ("write", self.builder.write):
            if self.builder.can_transfer(op, reservation, at):
                copy(reservation, at)
            elif "denials" in self.features:
                self.builder.expect_access_denied(reservation, at, op)
        if "retain" in self.features:
            held = self.builder.model.handles[handle := self.builder.retain(reservation, at)]
            self.builder.properties(handle)
            if held.memory.shareable and not held.imported:
                self.builder.close(self.builder.export(handle))
            if self.chance(0.5):
                self.builder.release(handle)

    @precondition(_allowed("revisits"))
    @rule()
    def reserve_again(self) -> None:
        """A hint at space that is taken must not be followed."""
        name, mapping = self.mapping()
        held = self.builder.model.reservations[name]
        for at in 0, mapping.at, mapping.end, self.random.randrange(held.chunks):
            size, alignment = self.random.choice([1, 1, 2, held.chunks]), self.random.choice([0, 0, 2**26])
            hint = {"after": name, "back": held.chunks - at, "alignment": alignment}
            taken = self.builder.reserve(size, held.process, **hint)
            again = self.builder.reserve(size, held.process, **hint | {"after": taken, "back": size})
            for each in taken, again:
                self.builder.address_free(each)

    @precondition(_allowed("retain"))
    @rule()
    def retain(self) -> None:
        handle = self.builder.retain(*self.interior())
        if self.chance(0.4):
            self.builder.release(handle)

    @precondition(_allowed("sharing"))
    @rule()
    def export(self) -> None:
        """Exports one handle, or a run of equal ones as torch shares them. Imports follow in any order."""
        held = self.builder.model.handles
        shareable = [name for name in held if held[name].memory.shareable and not held[name].imported]
        if shareable and self.chance(0.7):
            handles = [self.random.choice(shareable)]
        else:
            process, chunks = self.process(), self.random.choice(self.sizes)
            handles = [
                self.builder.create(chunks, process, shareable=True) for _ in range(self.random.randint(1, 3))
            ]
            for handle in handles:
                self.place(handle)
        fds = [self.hand_over(handle) for handle in handles]
        for fd in self.random.sample(fds, len(fds)):
            if self.chance(0.7):
                self.take_up(fd)

    def hand_over(self, handle: str) -> str:
        held, fd = self.builder.model.handles[handle], self.builder.export(handle)
        if "two processes" in self.features and self.chance(0.8):
            fd, original = self.builder.send(fd), fd
            if self.chance(0.5):
                self.builder.close(original)
        if self.chance(0.3):
            self.drop_references(held.memory, held.process)
        return fd

    @precondition(_allowed("sharing"))
    @rule()
    def import_(self) -> None:
        if fd := self.some(self.builder.model.fds):
            self.take_up(fd)

    def take_up(self, fd: str) -> None:
        handle = self.builder.import_(fd)
        if self.chance(0.4):
            self.builder.close(fd)
        if self.chance(0.85):
            self.place(handle)

    @precondition(_allowed("exit"))
    @rule()
    def exit(self) -> None:
        # Once at most, since another second process costs a context.
        if self.builder.model.created_by_second and not any(
            isinstance(step, Exit) for step in self.builder.steps
        ):
            self.builder.exit()


def planner(*features: str, gauges: Iterable[str] = ()) -> type[Planner]:
    return type("Sequences", (SequencePlanner,), {"features": set(features), "gauges": list(gauges)})
