"""How much a process may hold after it has repeated the same steps many times."""

from collections.abc import Iterator
from statistics import median_low
from typing import Any

from gpucts_reference.allocator import MIB, Settings
from gpucts_reference.allocator_books import Problem

WARM_UP = 2
"""Rounds in which the driver may still load code and open files."""

LEAK = {"fds": 1, "address space": MIB, "card memory": MIB}
"""The least that counts as a leak when a typical round loses it: half of the smallest chunk, or one fd."""


def cycle_footprint(settings: Settings, cycle: list[dict[str, Any]]) -> int:
    """What one round would reserve if it reused nothing."""
    return sum(settings.footprint(entry["size"]) for entry in cycle)


def cycle_bound(settings: Settings, cycle: list[dict[str, Any]], rounds: int) -> int:
    """The most that may be reserved after so many rounds.

    A kept block pins its own bytes and one gap. Best fit fills any gap that the largest kept block
    fits in before it takes new memory, so no gap lasts that is larger. Blocks that come and go need
    room for one round, one more while they wait for another stream, and one for the gaps being filled.
    """
    kept = [settings.rounded(entry["size"]) for entry in cycle if entry["span"] == "kept"]
    pinned = sum(
        size + max(other for other in kept if settings.is_large(other) == settings.is_large(size))
        for size in kept
    )
    return rounds * pinned + 3 * cycle_footprint(settings, cycle)


def typical_rise(rounds: list[dict[str, Any]], measure: str, moment: str) -> int:
    """From the start of a round to that moment in it. What happens once, or now and then, does not count."""
    return int(median_low(each[moment][measure] - each["before"][measure] for each in rounds[WARM_UP:]))


def process_leaks(observation: dict[str, Any], who: str) -> Iterator[Problem]:
    rounds = observation[who]
    for measure, unit in ("fds", "fds"), ("address space", "bytes of address space"):
        if (lost := typical_rise(rounds, measure, "after")) >= LEAK[measure]:
            yield Problem(
                "leak",
                f"the {who} loses {lost} {unit} in every round",
            )


def card_leaks(losses: list[list[int]]) -> Iterator[Problem]:
    """`losses` says how far the card's free memory fell in each round, and in an equally long rest after it.

    Only a loss that recurs in seven rounds out of eight, and not in the rests, scales with the repeat count.
    """
    working, resting = (sorted(column) for column in zip(*losses, strict=True))
    few = len(working) // 8
    if (lost := working[few] - max(0, resting[-1 - few])) >= LEAK["card memory"]:
        yield Problem("leak", f"the card loses {lost} bytes of free memory in every round")
