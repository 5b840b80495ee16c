"""Sequences in which something is numerous: chunks and handles, or the uses of one memory."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from gpucts.host import Call
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.steps.handles import Churn


def large_model(seed: int, handles: int, sharing: bool, denials: bool, retain: bool = False) -> Call:
    """A reservation grows in runs, as an expandable segment does. Then parts change, and it shrinks."""
    random, s = Random(seed), Builder()
    r, mapped, retained = s.reserve(handles + 1), list[str](), list[str]()

    def use(at: int) -> None:
        s.write(r, at)
        s.read(r, at)

    while (start := len(mapped)) < handles:
        for at in range(start, min(start + random.choice([1, 7, 40, 300]), handles)):
            mapped.append(s.create(1, shareable=sharing))
            s.map(r, at, mapped[-1])
        s.set_access(r, start, len(mapped) - start, "read-write")
        for at in {
            start,
            len(mapped) - 1,
            *random.choices(range(start, len(mapped)), k=(len(mapped) - start) // 4),
        }:
            use(at)
        retained += [s.retain(r, at) for at in (start, len(mapped) - 1) if retain]
    if sharing and handles > 1000:  # as many again, which take no memory
        _each(s.import_, [s.export(random.choice(mapped))] * handles)
    _each(s.release, retained)
    for _ in range(8):
        chunks, s.cut = random.randint(2, 24), random.choice([0, random.randrange(1, 4096)])
        s.write(r, at := random.randrange(handles - chunks), chunks)
        s.read(r, at, chunks)
    s.cut = 0
    for access in "read", "none", "read-write":
        first = random.randrange(handles // 8)
        s.set_access(r, first, chunks := handles - first - random.randrange(handles // 8), access)
        for at in (first, first + chunks - 1, *random.sample(range(handles), 8)) if denials else ():
            s.expect_access_denied(r, at, random.choice(["read", "write"]))
    s.set_access(r, 0, handles, "read-write")
    for at in (holes := random.sample(range(handles), handles // 5)):
        s.unmap(r, at)
    for at in holes:
        if random.random() < 0.5:
            fd = s.export(mapped[at]) if sharing else None
            s.release(mapped[at])
            mapped[at] = s.import_(fd) if fd else s.create(1)
        s.attach(r, at, mapped[at])
        if s.mapping(r, at).handle.memory.patterns:
            s.read(r, at)
        use(at)
    for at in reversed(range(handles // 2, handles)):
        s.unmap(r, at)
    return s.call(**({"first_fd": 1100} if sharing else {}))


def crowd(seed: int, count: int, sharing: bool, retain: bool, churn: int = 0) -> Call:
    """Each step that can pile up on one memory is taken `count` times, on an own handle and an imported one.

    The piles then go in any order, and the memory must last until the last of them has gone.
    """
    random, s = Random(seed), Builder()
    home, idle = s.reserve(3), s.reserve(1)
    unmapped = s.filled(idle, 0)
    s.unmap(idle, 0)
    handles = [s.filled(home, 0, shareable=sharing)]
    fd = s.export(handles[0]) if sharing else ""
    if sharing:
        handles.append(s.import_(fd))
        s.attach(home, 1, handles[1])

    def aliases(place: int) -> Callable[[], None]:
        r = s.reserve(count)
        for at in range(count):
            s.map(r, at, handles[place])
        s.set_access(r, 0, count, "read-write")
        s.write(r, random.randrange(count))

        def end() -> None:
            _each(partial(s.unmap, r), random.sample(range(count), count))
            s.address_free(r)

        return end

    def pile(make: Callable[[], str], end: Callable[[str], None]) -> Callable[[], None]:
        names = [make() for _ in range(count)]
        return lambda: _each(end, random.sample(names, count))

    piles: list[Callable[[], Callable[[], None]]] = [partial(aliases, at) for at in range(len(handles))]
    if retain:
        piles += [partial(pile, partial(s.retain, home, at), s.release) for at in range(len(handles))]
    if sharing:
        piles.append(partial(pile, partial(s.export, handles[0]), s.close))
        piles.append(partial(pile, partial(s.import_, fd), s.release))
    random.shuffle(piles)
    endings = [build() for build in piles]
    if churn:  # so that whatever the driver numbers in turn comes round to them
        s.add(Churn, 0, times=churn)
    endings += [partial(s.release, handle) for handle in handles]
    if sharing:
        endings.append(partial(s.close, fd))
    for end in random.sample(endings, len(endings)):
        end()
        s.read(home, 0)
    for _ in range(count):
        s.attach(home, 2, unmapped, random.choice(["read", "read-write"]))
        s.unmap(home, 2)
    return s.call()


def _each(take: Callable[[Any], object], things: list[Any]) -> None:
    for thing in things:
        take(thing)
