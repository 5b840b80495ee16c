"""How a statistic's peak and running totals follow from step to step."""

from collections.abc import Iterator

from gpucts_reference.allocator.observation import FIGURES, Figures


def wrong_figures(
    old: Figures, new: Figures, rise: int, peak: int, resets: str | None
) -> Iterator[tuple[str, int, int]]:
    """The name of each wrong figure, with its value and the right one."""
    (was, _, allocated, freed), current = old, new[0]
    running_totals = (0, 0) if resets == "accumulated" else (allocated + rise, freed + rise + was - current)
    expected = current, current if resets == "peak" else peak, *running_totals
    if new != expected:
        yield from (each for each in zip(FIGURES, new, expected, strict=True) if each[1] != each[2])


def wrong_pinned_figures(old: Figures, new: Figures, resets: str | None) -> Iterator[tuple[str, int, int]]:
    """The peak is the sum of those of the size classes, and so is only bounded."""
    rise = max(new[2] - old[2], 0)
    peak = max(old[1], new[0], min(new[1], old[1] + rise))
    return wrong_figures(
        old, new, rise, peak, {"peak_host": "peak", "accumulated_host": "accumulated"}.get(resets or "")
    )
