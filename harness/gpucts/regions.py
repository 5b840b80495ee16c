"""The facts that a judge names, and that the regions of known defects ask about."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpucts_reference.interval import Interval

Facts = Mapping[str, Any]
"""Values for a whole call, or arrays that broadcast to the judged one. A function stands for its result."""


@dataclass(frozen=True)
class Fact:
    kind: type[bool] | type[float] | type[str] | type[Interval]
    """An Interval is a model of a defective kernel, for use as a ceiling."""
    meaning: str
