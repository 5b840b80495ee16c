"""Each statistic has a peak and two running totals, which must follow from step to step."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpucts_reference.allocator.ledger import GROWS, Problem

_OF_BLOCKS = ("allocation.", "allocated_bytes.", "active.", "active_bytes.", "requested_bytes.")


class Figures(NamedTuple):
    current: int
    peak: int
    allocated: int
    freed: int


def compare_history(
    before: dict[str, Any], after: dict[str, Any], trace: list[list[Any]], reset: str | None
) -> Iterator[Problem]:
    added: Counter[str] = Counter()
    falls_back = False  # so that the step's peak may lie above its end
    for action, _, size in trace:
        falls_back |= action.startswith("free_") and bool(added["allocation.all"])
        added.update({"allocation.all": action == "alloc", "requested_bytes.all": size * (action == "alloc")})
        added.update({"reserved_bytes.all": size * (action in GROWS)})
    for name in before:
        old, new = Figures(*before[name]), Figures(*after[name])
        rise = added.get(name, max(new.allocated - old.allocated, 0))
        right = Figures(
            new.current,
            max(old.peak, new.current),
            old.allocated + rise,
            old.freed + rise + old.current - new.current,
        )
        if (falls_back or not name.startswith(_OF_BLOCKS)) and right.peak < new.peak <= old.current + rise:
            right = right._replace(peak=new.peak)
        yield from _differences(name, new, _after(reset, right), "history", name)


def compare_pinned_history(before: list[int], after: list[int], reset: str | None) -> Iterator[Problem]:
    """Its peak is the sum of those of the size classes, and so is only bounded."""
    old, new = Figures(*before), Figures(*after)
    rise = max(new.allocated - old.allocated, 0)
    peak = max(old.peak, new.current, min(new.peak, old.peak + rise))
    right = Figures(new.current, peak, old.allocated + rise, old.freed + rise + old.current - new.current)
    yield from _differences("pinned bytes", new, _after(reset, right), "pinned history")


def _after(reset: str | None, figures: Figures) -> Figures:
    if reset == "peak":
        return figures._replace(peak=figures.current)
    return figures._replace(allocated=0, freed=0) if reset == "accumulated" else figures


def _differences(name: str, found: Figures, right: Figures, *at: str) -> Iterator[Problem]:
    for place, (got, value) in enumerate(zip(found, right, strict=True)):
        if got != value:
            text = f"{name}.{Figures._fields[place]} is {got}, not {value}"
            yield Problem("statistics", text, (*at, place), f"got != {value}")
