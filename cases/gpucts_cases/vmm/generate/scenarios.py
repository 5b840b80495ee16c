"""Fixed sequences. Between them they reach every coverage goal. Each adds its steps to a builder."""

from collections.abc import Callable
from itertools import product
from typing import Any

from gpucts.host import Call
from gpucts_cases.vmm.calls import GRANULE, TORCH_CHUNK
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.steps.handles import Granularity

Scenario = Callable[[Builder], None]


def call_of(*scenarios: Scenario, least_chunk: int = GRANULE, by: str = "copy", **more: Any) -> Call:
    builder = Builder(least_chunk, by)
    for scenario in scenarios:
        scenario(builder)
    return builder.call(**more)


def grow_and_remap(s: Builder) -> None:
    s.add(Granularity, 0, shareable=False)
    r = s.reserve(8)
    first, middle, last = s.filled(r, 0, 2), s.filled(r, 2, 1), s.filled(r, 3, 3)
    s.write(r, 1, 3)
    s.properties(middle)
    s.release(last)
    s.unmap(r, 2)
    s.filled(r, 2)
    s.read(r, 0, 6)
    s.unmap(r, 0)
    s.attach(r, 0, middle)
    s.attach(r, 6, first, "read")
    s.read(r, 5, 3)


def on_another_thread(s: Builder) -> None:
    s.thread = 1


def short_lived(s: Builder) -> None:
    s.filled(s.reserve(1), 0)


def access_over_subranges(s: Builder) -> None:
    r = s.reserve(9)
    for at, chunks in ((1, 1), (2, 3), (5, 2), (7, 1)):
        s.filled(r, at, chunks)
    for at, chunks, access in ((2, 3, "read"), (5, 3, "none"), (1, 7, "read"), (2, 5, "read-write")):
        s.set_access(r, at, chunks, access)
        s.get_access(r, at + chunks - 0.5)
    s.read(r, 1, 7)


def equal_chunks(s: Builder) -> None:
    """As torch maps them, here on both sides of 4 GiB."""
    middle = 2**32 // TORCH_CHUNK
    r = s.reserve(middle + 2)
    for at in range(middle - 2, middle + 2):
        s.filled(r, at)
    s.set_access(r, middle - 1, 2, "none")
    s.set_access(r, middle - 1, 2, "read")
    s.read(r, middle - 2, 4)


def aliases(s: Builder) -> None:
    r = s.reserve(4, alignment=2**30)
    following = s.reserve(2, after=r)
    handle = s.filled(r, 0, 2)
    s.attach(r, 2, handle, "read")
    s.attach(following, 0, handle)
    s.release(handle)
    s.write(following, 1)
    s.unmap(following, 0)
    s.address_free(following)
    s.unmap(r, 0)
    s.read(r, 2, 2)


def hints_at_taken_space(s: Builder) -> None:
    s.filled(r := s.reserve(3), 1)
    for back in 1, 2, 3:
        s.reserve(1, after=r, back=back)


def beyond_4_gib(s: Builder) -> None:
    """One allocation of more than 2³² bytes, with a neighbour behind it."""
    chunks = 2**32 // TORCH_CHUNK + 2
    r = s.reserve(chunks + 1)
    s.attach(r, 0, s.create(chunks))
    s.filled(r, chunks)
    for at in (0, chunks // 2 - 2, chunks - 3):
        s.write(r, at, 3)
    s.read(r, chunks - 3, 4)
    s.set_access(r, 0, chunks, "read")
    s.unmap(r, 0)


def shared_beyond_4_gib(s: Builder) -> None:
    chunks = 2**32 // TORCH_CHUNK + 2
    ours, theirs = s.reserve(chunks), s.reserve(chunks, process=1)
    s.attach(ours, 0, handle := s.create(chunks, shareable=True))
    s.attach(theirs, 0, s.import_(s.send(s.export(handle))))
    for at in (0, chunks // 2 - 1, chunks - 3):
        s.write(ours, at, 3)
        s.read(theirs, at, 3)


def retained_handles(s: Builder) -> None:
    r = s.reserve(6)
    created = s.filled(r, 0, 2)
    s.release(s.retain(r, 0))
    s.release(created)
    s.filled(r, 2, 2)  # takes the place of memory that was freed too early
    retained = s.retain(r, 1.5)
    s.unmap(r, 0)
    s.properties(retained)
    s.attach(r, 4, retained)
    s.read(r, 4, 2)


def handles_looked_up(s: Builder) -> None:
    r = s.reserve(4)
    s.filled(r, 0, 2)
    s.release(s.filled(r, 2, 2))
    for at in (0, 1.5, 2, 4 - 2**-30):
        s.look_up(r, at)


def shared_in_one_process(s: Builder) -> None:
    r = s.reserve(8)
    small, large = s.filled(r, 0, 1, shareable=True), s.filled(r, 1, 2, shareable=True)
    small_fd, large_fd = s.export(small), s.export(large)
    s.attach(r, 3, s.import_(small_fd))
    s.write(r, 3)
    s.unmap(r, 1)
    s.release(large)
    once, twice = s.import_(large_fd), s.import_(large_fd)
    s.close(large_fd)
    s.attach(r, 4, once)
    s.release(once)
    s.properties(twice)
    s.attach(r, 6, twice)
    s.write(r, 5, 2)


def shared_run_of_chunks(s: Builder) -> None:
    """As torch shares a tensor: equal chunks, an fd for each, and one SetAccess for them all."""
    r = s.reserve(6)
    fds = [s.export(s.filled(r, at, shareable=True)) for at in range(3)]
    for at, fd in enumerate(fds, 3):
        s.map(r, at, s.import_(fd))
        s.close(fd)
    s.set_access(r, 3, 3, "read-write")
    s.read(r, 3, 3)


def shared_both_ways(s: Builder) -> None:
    places = s.reserve(6), s.reserve(6, process=1)
    for at, (ours, theirs) in ((0, places), (3, places[::-1])):
        handle = s.filled(ours, at, 2, shareable=True)
        s.attach(theirs, at, s.import_(s.send(fd := s.export(handle))))
        s.close(fd)
        s.read(theirs, at, 2)
        s.write(theirs, at + 1)
        s.unmap(ours, at)
        s.release(handle)
        s.read(theirs, at, 2)


def exporter_exits(s: Builder) -> None:
    ours, theirs = s.reserve(3), s.reserve(3, process=1)
    early = s.send(s.export(s.filled(theirs, 0, 1, shareable=True)))
    late = s.send(s.export(s.filled(theirs, 1, 2, shareable=True)))
    s.attach(ours, 0, s.import_(early))
    s.close(early)
    s.exit()
    s.attach(ours, 1, s.import_(late))
    s.read(ours, 0, 3)


def denied_copies(s: Builder) -> None:
    """Tries them on own and on imported memory, in each state that forbids a copy."""
    r = s.reserve(5)
    s.attach(r, 2, s.import_(s.export(s.filled(r, 0, 2, shareable=True))))
    for at in 0, 2:
        for access in "read", "none":
            s.set_access(r, at, 2, access)
            for chunk, to in product((at, at + 1, 4), ("read", "write")):
                s.expect_access_denied(r, chunk, to)
        s.set_access(r, at, 2, "read")
        s.read(r, at, 2)


def peer_flags(s: Builder) -> None:
    """A grant to one GPU is none to the other, nor to a later mapping."""
    r = s.reserve(4)
    s.filled(r, 0, 2)
    s.set_access(r, 0, 2, "read", peer=True)
    s.filled(r, 2, 2)
    s.set_access(r, 0, 4, "read-write", peer=True)
    s.set_access(r, 2, 2, "none")


def peer_growth(s: Builder) -> None:
    r = s.reserve(4)
    for at in (0, 2):
        s.filled(r, at, 2)
        s.set_access(r, at, 2, "read-write", peer=True)
        s.read(r, 0, at + 2, "kernel", peer=True)
        s.write(r, at + 1, 1, "kernel", peer=True)
