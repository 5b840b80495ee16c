"""How a case's cost figures changed between two runs. See docs/costs.md."""

import math
from collections.abc import Iterator
from enum import Enum, auto

from gpucts.figures import Figure
from gpucts.record import CaseResult, RunRecord
from gpucts.util.text import counted

_RED_GROWTH = {"count": 1.1, "time": 2}
"""A figure that grows by this factor is a regression."""
_LISTED_FROM = {"count": 1, "time": 1.25}
"""Times differ by less than this from one run of a build to the next."""
_RED_GROWTH_OF_SECONDS = 1.5
"""A ratio also doubles if its yardstick gets faster, so the work itself must have slowed this much."""
_STEADY_YARDSTICK = 1.1
"""A yardstick that slows by more shows a busier machine, which slows some code more than other code."""
_MOST_FOR_A_BUSY_MACHINE = 2


class Shift(Enum):
    REGRESSED = auto()
    CHANGED = auto()
    NOT_COMPARED = auto()


def is_too_noisy(case: CaseResult) -> bool:
    """Returns whether the case ran, but none of its figures can be trusted."""
    return bool(case.costs) and all(figure.too_noisy for figure in case.costs.values())


def hardware_of(record: RunRecord, case: CaseResult) -> str:
    """Returns the kind of GPU or CPU that a case ran on."""
    card = record.environment.get("card") or "an unnamed device"
    return f"{card} (a stand-in)" if case.stand_in else card


def between(
    old: RunRecord, before: CaseResult, new: RunRecord, now: CaseResult
) -> Iterator[tuple[Shift, str, str]]:
    """Yields each change with a heading and a line, the largest growth first."""
    pairs = {name: (before.costs[name], now.costs[name]) for name in now.costs if name in before.costs}
    obstacles: dict[str, int] = {}
    other_hardware = _other_hardware(hardware_of(old, before), hardware_of(new, now))
    for name, (was, figure) in sorted(pairs.items(), key=lambda pair: -growth(*pair[1])):
        if obstacle := other_hardware or _obstacle(was, figure):
            obstacles[obstacle] = obstacles.get(obstacle, 0) + 1
        elif shift := shift_of(was, figure):
            yield shift, now.id, f"{name}: {_in_words(was, figure)}"
    for obstacle, count in obstacles.items():
        yield Shift.NOT_COMPARED, obstacle, f"{now.id}: {count:,} of {counted(len(pairs), 'figure')}"


def _other_hardware(old: str, new: str) -> str:
    if old != new:
        return f"the hardware differs: {old} → {new}"
    return f"the run's parts were on different hardware: {new}" if " | " in new else ""


def _obstacle(old: Figure, new: Figure) -> str:
    if (old.kind, old.unit, old.basis) != (new.kind, new.unit, new.basis):
        return "the two runs measured different things, such as two versions of a trace"
    reason = new.too_noisy or old.too_noisy
    return reason and f"too noisy: {reason}"


def growth(old: Figure, new: Figure) -> float:
    if old.value == new.value:
        return 1
    return new.value / old.value if old.value else math.inf


def shift_of(old: Figure, new: Figure) -> Shift | None:
    """Classifies the change between two comparable figures. Returns None if noise explains it."""
    factor = growth(old, new)
    least = _LISTED_FROM[new.kind] * (1 + old.noise) * (1 + new.noise)
    if 1 / least <= factor <= least:
        return None
    return Shift.REGRESSED if factor > 1 and round(way_to_red(old, new), 9) >= 1 else Shift.CHANGED


def way_to_red(old: Figure, new: Figure) -> float:
    """Returns 0 for no change, and 1 or more for a regression. The scale is logarithmic."""
    factor, red = growth(old, new), _RED_GROWTH[new.kind]
    if not (old.seconds and new.seconds):
        return math.log(factor, red)
    work = new.seconds / old.seconds
    red *= min(max(work / factor / _STEADY_YARDSTICK, 1), _MOST_FOR_A_BUSY_MACHINE)
    return min(math.log(factor, red), math.log(work, _RED_GROWTH_OF_SECONDS))


def _in_words(old: Figure, new: Figure) -> str:
    factor = growth(old, new)
    words = f"{old.amount.removesuffix(f' {old.unit}')} → {new.amount}"
    if 2 <= factor < math.inf:
        words += f" ({factor:,.1f} times as much)"
    elif factor < 2:
        words += f" ({factor - 1:+.1%})" if abs(factor - 1) < 0.1 else f" ({factor - 1:+.0%})"
    if old.seconds and new.seconds:
        words += f"; the work itself: {_duration(old.seconds)} → {_duration(new.seconds)}"
    return words


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.000999 else f"{seconds * 1e3:,.4g} ms"
