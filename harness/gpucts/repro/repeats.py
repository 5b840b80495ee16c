"""How many passes in a row show that a failure is gone."""

_CHANCE_TO_MISS = 0.001
_STEADY = 3, 3
"""A failure that is not flaky came three times in three runs, as a race can by chance."""


def needed(flaky: tuple[int, int] | None) -> int:
    """A few runs say little of the true rate, so every rate counts, by how well it fits them.

    That is Laplace's rule of succession: each further pass makes the next one likelier.
    """
    hits, tries = flaky or _STEADY
    passes, chance = 0, 1.0
    while chance > _CHANCE_TO_MISS:
        chance *= (tries - hits + passes + 1) / (tries + passes + 2)
        passes += 1
    return passes
