"""Counts of what has been checked, for one call or summed over a case."""

from collections import Counter
from dataclasses import dataclass, field

from gpucts.figures import Figure, merge_figures
from gpucts.record import ErrorMap, WorstError, merge_maps


@dataclass
class Tally:
    examples: int = 0
    calls_judged: int = 0
    """The calls that gave at least one result that counts."""
    results: int = 0
    """The results that count towards a pass: not weak, not expected failures, and not from an `aside`."""
    judged: Counter[str] = field(default_factory=Counter)
    """The number of checked results, by unit."""
    weak: int = 0
    """The results whose tolerance is so wide that checking them says little."""
    excused: Counter[str] = field(default_factory=Counter)
    """The number of expected failures, by known defect."""
    excused_quantities: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a known defect and a quantity in which it had an expected failure."""
    steered: Counter[str] = field(default_factory=Counter)
    """The calls that were not run because they would trigger a known defect, by defect."""
    unrun: Counter[str] = field(default_factory=Counter)
    """Calls that could not run here, by reason."""
    declined: Counter[str] = field(default_factory=Counter)
    """Calls that a user's function declined, by reason. Others replace them, so they are not `inputs`."""
    implementations: Counter[str] = field(default_factory=Counter)
    """The number of calls that each of the user's functions ran."""
    lacked_room: bool = False
    """Whether some of those calls lacked GPU memory."""
    features: set[str] = field(default_factory=set)
    regimes: Counter[str] = field(default_factory=Counter)
    """How often each coverage goal was reached."""
    behaviour: dict[str, set[str]] = field(default_factory=dict)
    worst: WorstError | None = None
    maps: dict[str, ErrorMap] = field(default_factory=dict)
    costs: dict[str, Figure] = field(default_factory=dict)

    @property
    def inputs(self) -> int:
        """All calls, including those that were not run."""
        return self.examples + self.steered.total() + self.unrun.total()

    @property
    def too_many_weak(self) -> bool:
        return self.weak > 100 * self.results

    @property
    def suffices(self) -> bool:
        """A case passes only if at least 10% of its inputs could be checked, and 1% of its results count."""
        return self.results > 0 and 10 * self.calls_judged >= self.inputs and not self.too_many_weak

    def add(self, other: "Tally") -> None:
        for name in ("examples", "calls_judged", "results", "weak"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("judged", "excused", "excused_quantities", "steered", "unrun", "features", "regimes"):
            getattr(self, name).update(getattr(other, name))
        self.declined.update(other.declined)
        self.implementations.update(other.implementations)
        for question, answers in other.behaviour.items():
            self.behaviour.setdefault(question, set()).update(answers)
        if other.worst and (self.worst is None or other.worst.share > self.worst.share):
            self.worst = other.worst
        merge_maps(self.maps, other.maps)
        merge_figures(self.costs, other.costs)
