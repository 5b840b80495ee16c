"""How many passes in a row show that a failure is gone."""

_CHANCE_TO_MISS = 0.001
_STEADY = 3, 3
"""A failure that is not marked flaky was seen in 3 of 3 runs, which a race can also do by chance."""


def needed(flaky: tuple[int, int] | None) -> int:
    """Returns the number of passes after which a failure that is still there is missed once in 1,000 times.

    A few runs say little about the true failure rate, so this uses Laplace's rule of succession, which
    averages over all rates.
    """
    hits, tries = flaky or _STEADY
    passes, chance = 0, 1.0
    while chance > _CHANCE_TO_MISS:
        chance *= (tries - hits + passes + 1) / (tries + passes + 2)
        passes += 1
    return passes
