"""What a workload cost, as a case reports it and the run record keeps it. See docs/costs.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpucts.util.text import sized


@dataclass(frozen=True)
class Figure:
    """One measured cost. A smaller value is better."""

    kind: Literal["count", "time"]
    """A count needs no clock. `compare` is red if a count grew by a tenth, or if a time doubled."""
    value: float
    unit: str = ""
    """The words after the value, such as "calls" or "times a copy". "bytes" is shown as KiB, MiB or GiB."""
    noise: float = 0
    """How far the value may be off, as a share of it. `compare` ignores a change that this explains."""
    too_noisy: str = ""
    """If the value cannot be trusted: the reason. It is then shown, but fails nothing."""
    basis: str = ""
    """What the value depends on besides the build, such as a digest of a user's file.

    Two figures are compared only if this is the same in both.
    """
    seconds: float = 0
    """For a time that is a ratio to a yardstick: how long the work itself took."""

    def __post_init__(self) -> None:
        if not (0 <= self.value < math.inf and 0 <= self.noise < math.inf):
            raise ValueError(f"a cost of {self.value} with a noise of {self.noise} is negative or not finite")

    @property
    def amount(self) -> str:
        return amount(self.value, self.unit)

    def __str__(self) -> str:
        if self.too_noisy:
            return f"{self.amount} (too noisy to compare: {self.too_noisy})"
        return f"{self.amount} (±{self.noise:.0%})" if self.noise >= 0.005 else self.amount


def amount(value: float, unit: str) -> str:
    """Returns a value with its unit, as in "1.5 GiB"."""
    if unit == "bytes":
        return sized(value)
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()


def merge_figures(into: dict[str, Figure], others: Mapping[str, Figure]) -> None:
    """Adds figures to a case's. Of two with one name, it keeps the larger count or the less noisy time."""
    for name, other in others.items():
        into[name] = min(into.get(name, other), other, key=_preference)


def _preference(figure: Figure) -> tuple[bool, float]:
    return bool(figure.too_noisy), -figure.value if figure.kind == "count" else figure.noise
