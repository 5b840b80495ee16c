"""Short lives of one memory after another: its handles, mappings and fds come and go in any order."""

from collections.abc import Callable, Collection
from random import Random

from gpucts.host import Call
from gpucts_cases.driver import ACCESS
from gpucts_cases.kits.steps.threads import NEW_THREAD
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_reference.vmm.model import Mapping

_PLACES = 6


class Lives:
    """The memory is looked at through whatever is left of it, and a leak shows once all has gone."""

    def __init__(self, seed: int, features: Collection[str]) -> None:
        """Any of: retain, sharing, two processes, threads, denials."""
        self.random, self.features, self.s = Random(seed), features, Builder()
        self.chunks = self.random.choice([1, 1, 2, 3])
        processes = range(2 if "two processes" in features else 1)
        self.homes = [self.s.reserve(_PLACES * self.chunks, process) for process in processes]

    def plan(self, length: int) -> Call:
        while len(self.s.steps) < length:
            self.live()
        return self.s.call()

    def live(self) -> None:
        s, random = self.s, self.random
        shareable = "sharing" in self.features and random.random() < 0.85
        handle = s.create(self.chunks, random.randrange(len(self.homes)), shareable)
        self.memory = s.model.handles[handle].memory
        switches_threads = "threads" in self.features and random.random() < 0.4
        # A few kinds of move, each taken often, reach further than all kinds taken once.
        gains = [
            self.map,
            *random.sample([self.map, self.retain, self.share, self.use, self.other_memory], 3),
        ]
        if shareable:
            gains += [self.share, self.import_]
        growth = random.randint(2, 10)
        while losses := self.losses():
            growth -= 1
            thread = random.randint(0, NEW_THREAD)
            s.thread = thread if switches_threads else 0
            if growth < 0 and not self.mappings() and random.random() < 0.4:
                self.revive()
            else:
                random.choice(gains if random.random() < (0.8 if growth >= 0 else 0.25) else losses)()

    def handles(self) -> list[str]:
        return [name for name, each in self.s.model.handles.items() if each.memory is self.memory]

    def fds(self) -> list[str]:
        return [name for name, each in self.s.model.fds.items() if each.memory is self.memory]

    def mappings(self) -> list[tuple[str, Mapping]]:
        return [(name, each) for name, each in self.s.model.mappings() if each.handle.memory is self.memory]

    def losses(self) -> list[Callable[[], None]]:
        s, pick = self.s, self.random.choice
        handles, fds, places = self.handles(), self.fds(), [(r, each.at) for r, each in self.mappings()]
        ways: list[tuple[object, Callable[[], None]]] = [
            (handles, lambda: s.release(pick(handles))),
            (fds, lambda: s.close(pick(fds))),
            (places, lambda: s.unmap(*pick(places))),
        ]
        return [way for things, way in ways if things]

    def free_place(self, process: int) -> tuple[str, int] | None:
        held = self.s.model.reservations[home := self.homes[process]]
        free = [at for at in range(0, held.chunks, self.chunks) if not held.mapping_at(at)]
        return (home, self.random.choice(free[:2])) if free else None

    def map(self) -> None:
        handle = self.random.choice(self.handles() or [""])
        if handle and (place := self.free_place(self.s.model.handles[handle].process)):
            self.s.map(*place, handle)
            self.expect_access_denied(*place)
            if not self.memory.patterns or self.random.random() < 0.6:
                self.s.set_access(*place, self.chunks, "read-write")
                if not self.memory.patterns or self.random.random() < 0.3:
                    self.s.write(*place, self.chunks)
            if self.random.random() < 0.4:
                self.s.set_access(*place, self.chunks, self.random.choice(["read", "read", "none"]))

    def use(self) -> None:
        for home, mapping in self.some_mapping():
            self.s.set_access(home, mapping.at, self.chunks, access := self.random.choice(list(ACCESS)))
            if access == "read-write":
                self.s.write(home, mapping.at, self.chunks)
            self.expect_access_denied(home, mapping.at)

    def expect_access_denied(self, home: str, at: int) -> None:
        if "denials" in self.features and self.random.random() < 0.4:
            self.s.expect_access_denied(home, at, self.random.choice(["read", "write"]))

    def some_mapping(self) -> list[tuple[str, Mapping]]:
        return self.random.sample(mappings := self.mappings(), min(len(mappings), 1))

    def retain(self) -> None:
        for home, mapping in self.some_mapping() if "retain" in self.features else ():
            self.s.properties(self.s.retain(home, mapping.at + self.random.randrange(2 * self.chunks) / 2))

    def share(self) -> None:
        own = [name for name in self.handles() if not self.s.model.handles[name].imported]
        if own and self.memory.shareable:
            fd = self.s.export(self.random.choice(own))
            if len(self.homes) > 1 and self.random.random() < 0.7:
                self.s.send(fd)

    def import_(self) -> None:
        if not self.fds():
            self.share()
        if fds := self.fds():
            self.s.import_(self.random.choice(fds))

    def revive(self) -> None:
        if not self.handles():
            self.import_()
        self.map()

    def other_memory(self) -> None:
        """Other memory of the same size comes and goes, and must not be this one's."""
        process = self.random.randrange(len(self.homes))
        if place := self.free_place(process):
            handle = self.s.filled(*place, self.chunks, self.memory.shareable)
            self.s.unmap(*place)
            self.s.release(handle)
