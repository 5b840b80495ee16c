"""The statistics follow from the snapshot and the trace."""

from collections import Counter
from collections.abc import Iterator

from gpucts_reference.allocator.figures import wrong_figures, wrong_pinned_figures
from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.observation import GROWS, SHRINKS, Segment
from gpucts_reference.allocator.problems.accounts import (
    PinnedBytesMiscounted,
    StillPinned,
    WrongPinnedStatistic,
    WrongStatistic,
)
from gpucts_reference.problems import Problem

_OF_BLOCKS = ("allocation.", "allocated_bytes.", "active.", "active_bytes.", "requested_bytes.")


def current_values(history: History) -> Iterator[Problem]:
    ledger, found = history.ledger, history.seen.snapshot.statistics
    expected = _implied_by(history.segments)
    expected["num_ooms"], expected["reserved_bytes.all.peak"] = ledger.events["oom"], ledger.peak
    expected["num_device_alloc"] = sum(ledger.events[action] for action in GROWS)
    expected["num_device_free"] = sum(ledger.events[action] for action in SHRINKS)
    expected["memory_allocated"] = expected["allocated_bytes.all.current"]
    expected["memory_reserved"], expected["max_memory_reserved"] = ledger.reserved, ledger.peak
    peak = history.seen.snapshot.figures["allocated_bytes.all"][1]  # which peaks_and_totals checks
    expected["max_memory_allocated"] = expected["allocated_bytes.all.peak"] = peak
    for name, got in found.items():
        if got != (right := expected[name.removeprefix("accelerator.")]):
            yield WrongStatistic(name=name, got=got, expected=right)


def totals(history: History) -> Iterator[Problem]:
    """Those that the snapshot alone implies, on any release."""
    expected = _implied_by(history.segments)
    for name in "allocated_bytes.all.current", "reserved_bytes.all.current":
        if (got := history.seen.snapshot.statistics[name]) != expected[name]:
            yield WrongStatistic(name=name, got=got, expected=expected[name])


def _implied_by(segments: list[Segment]) -> Counter[str]:
    """Counts of segments and of split blocks leave expandable segments out."""
    implied: Counter[str] = Counter()
    for segment in segments:
        own = Counter(reserved_bytes=segment.size, segment=int(not segment.expandable))
        for _, size, requested, state in segment.blocks:
            if state == "active_allocated":
                own["allocation"] += 1
                own["allocated_bytes"] += size
            if state != "inactive":
                own["active"] += 1
                own["active_bytes"] += size
                own["requested_bytes"] += requested
            elif not segment.expandable and len(segment.blocks) > 1:
                own["inactive_split"] += 1
                own["inactive_split_bytes"] += size
        for name, value in own.items():
            implied[f"{name}.all.current"] += value
            implied[f"{name}.{'large' if segment.large else 'small'}_pool.current"] += value
    return implied


def peaks_and_totals(history: History) -> Iterator[Problem]:
    """Each statistic's peak and running totals follow from those before the step."""
    if history.previous is None:
        return
    rises: dict[str, int] = {}
    if history.trace:
        rises = dict.fromkeys(["allocation.all", "requested_bytes.all", "reserved_bytes.all"], 0)
    frees_again = False  # so that the step's peak may lie above its end
    for action, _, size in history.trace:
        frees_again |= action.startswith("free_") and bool(rises["allocation.all"])
        if action == "alloc":
            rises["allocation.all"] += 1
            rises["requested_bytes.all"] += size
        elif action in GROWS:
            rises["reserved_bytes.all"] += size
    for name, old in history.previous.snapshot.figures.items():
        new = history.seen.snapshot.figures[name]
        rise = rises.get(name, max(new[2] - old[2], 0))
        peak = max(old[1], new[0])
        if (frees_again or not name.startswith(_OF_BLOCKS)) and peak < new[1] <= old[0] + rise:
            peak = new[1]
        for figure, got, expected in wrong_figures(old, new, rise, peak, history.effects.resets):
            yield WrongStatistic(name=f"{name}.{figure}", got=got, expected=expected)


class PinnedStatistics:
    def __init__(self) -> None:
        self._reported: set[str] = set()
        """A miscount would show after every later step too."""

    def __call__(self, history: History) -> Iterator[Problem]:
        found = history.seen.pinned_statistics
        if found is None:
            return
        live, held = sum(block.size for block in history.model.pinned.values()), found.held[0]
        errors = {
            "too_few": min(found.in_use, held) < live,
            "held_at_the_end": history.effects.ends_program and held > 0,
            "too_many": found.in_use > held,
        }
        for error in [error for error in errors if errors[error] and error not in self._reported]:
            self._reported.add(error)
            yield PinnedBytesMiscounted(error=error, live=live, in_use=found.in_use, held=held)
        if history.seen.holdings.pinned_blocks and not held:
            yield StillPinned(count=history.seen.holdings.pinned_blocks)
        if history.previous and (before := history.previous.pinned_statistics):
            resets = history.effects.resets
            for figure, got, expected in wrong_pinned_figures(before.held, found.held, resets):
                yield WrongPinnedStatistic(figure=figure, got=got, expected=expected, resets=resets)
