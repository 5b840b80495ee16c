"""An axis of an error map, as the run record keeps it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    label: str
    edges: tuple[float, ...]
    """Rising and finite. Values beyond the ends fall into the outer cells."""
