"""Every short history that a mapping can have, since a driver may remember more than the last change."""

from itertools import product
from random import Random

from gpucts.host import Call
from gpucts_cases.driver import ACCESS
from gpucts_cases.vmm.generate.builder import Builder

_CHANGES = (*ACCESS, "the same memory", "other memory")
_DEPTH = 3


def _every_history(random: Random) -> list[str]:
    """A walk in which each run of `_DEPTH` changes occurs."""
    unseen, walk = [*product(_CHANGES, repeat=_DEPTH)], list[str]()
    while unseen:
        following = [run for run in unseen if [*run[:-1]] == walk[1 - _DEPTH :]]
        unseen.remove(run := random.choice(following or unseen))
        walk += run[-1:] if following else run
    return walk


def histories(seed: int) -> Call:
    """Walks through them with an own mapping and an imported one.

    After each change, just what was granted can be done.
    """
    random, s = Random(seed), Builder()
    for imported in False, True:
        r, handles = s.reserve(1), []
        for _ in range(2):
            own = s.filled(r, 0, shareable=True)
            handles.append(s.import_(s.export(own)) if imported else own)
            s.unmap(r, 0)
        s.map(r, 0, handles[0])
        for change in _every_history(random):
            s.thread = random.choice([s.thread, s.thread, *range(3)])
            if change in ACCESS:
                s.set_access(r, 0, 1, change)
            else:
                handles = handles[:: -1 if change == "other memory" else 1]
                s.unmap(r, 0)
                s.map(r, 0, handles[0])
            if change == "read-write":
                s.write(r, 0)
            for to in "read", "write":
                s.expect_access_denied(r, 0, to)
    return s.call()
