"""Faults that give right results, but slowly. Those marked `compared` show only beside a healthy run."""

import itertools
import time
from functools import partial

from planting import around, fault, wrap

timed = partial(fault, profile="nightly")
in_allocator = partial(timed, subsystem="allocator", device="cuda", cases="cost.time.requests.classic")


def _spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@timed(subsystem="segment_reduce", cases="cost.time.mean")
def each_segment_rescans_the_lengths(torch):
    """Quadratic in the number of segments."""

    @wrap("segment_reduce", torch)
    def _(real, *arguments, lengths, **named):
        _spin(1e-10 * len(lengths) ** 2)
        return real(*arguments, lengths=lengths, **named)


@timed(subsystem="segment_reduce", cases="cost.time.max", compared=True)
def columns_take_three_passes(torch):
    """Only data of two dimensions is slower."""

    @wrap("segment_reduce", torch)
    def _(real, data, *arguments, **named):
        return [real(data, *arguments, **named) for _ in range(3 if data.dim() == 2 else 1)].pop()


@timed(subsystem="igamma", cases="cost.time.float32", compared=True)
def asymptotic_branch_is_slower(torch):
    """The other branches are as fast as before."""

    @wrap("igammac", torch)
    def _(real, a, x):
        return [real(a, x) for _ in range(3 if a[0] > 20 else 1)].pop()


@in_allocator()
def request_visits_every_block(torch):
    """A linear search in place of a tree. It reads the count now and then, since that is slow too."""
    requests, blocks = itertools.count(), [0]

    @wrap("empty", torch)
    def _(real, *arguments, **named):
        if arguments[0] in (2**16, 2**22):
            if not blocks[0] or next(requests) % 1000 == 0:
                blocks[0] = torch.cuda.memory_stats()["active.all.current"]
            _spin(2e-8 * blocks[0])
        else:
            blocks[0] = 0
        return real(*arguments, **named)


@in_allocator(compared=True)
def large_request_is_slower(torch):
    """By the same time, however many blocks are live."""

    @wrap("empty", torch)
    def _(real, *arguments, **named):
        _spin(1e-5 if arguments[0] == 2**22 else 0)
        return real(*arguments, **named)


@timed(subsystem="vmm", cases="cost.time.mapping", after="gpucts_cases.vmm.worker.linux")
def unmap_visits_every_reservation(linux):
    """A list in place of a tree."""

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, *arguments):
        _spin(1e-6 * len(self.reservations))
        return real(*arguments)


@timed(subsystem="vmm", cases="cost.time.sharing", after="gpucts_cases.vmm.worker.linux", compared=True)
def import_is_slower(linux):
    """As if it made a round trip to another process."""

    @around(linux.LinuxStandIn, "import_fd")
    def _(self, real, *arguments):
        _spin(1e-4)
        return real(*arguments)
