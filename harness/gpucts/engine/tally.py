"""What has been judged so far, for one call or summed over a case."""

from collections import Counter
from dataclasses import dataclass, field

from gpucts.reports.record import ErrorMap, WorstError, merge_maps


@dataclass
class Tally:
    examples: int = 0
    calls_judged: int = 0
    """The examples that gave a result."""
    results: int = 0
    """In any unit, what was judged and was not weak, excused or an aside."""
    judged: Counter[str] = field(default_factory=Counter)
    weak: int = 0
    excused: Counter[str] = field(default_factory=Counter)
    excused_quantities: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of an entry and a quantity in which it excused something."""
    steered: Counter[str] = field(default_factory=Counter)
    unrun: Counter[str] = field(default_factory=Counter)
    """Calls that could not run here, by reason."""
    lacked_room: bool = False
    """Whether the card had too little memory for some of them."""
    features: set[str] = field(default_factory=set)
    regimes: Counter[str] = field(default_factory=Counter)
    behaviour: dict[str, set[str]] = field(default_factory=dict)
    worst: WorstError | None = None
    maps: dict[str, ErrorMap] = field(default_factory=dict)

    @property
    def suffices(self) -> bool:
        """For a pass: one call in ten gave a result, and not nearly all of the results were weak."""
        calls = self.examples + self.steered.total() + self.unrun.total()
        return self.results > 0 and 10 * self.calls_judged >= calls and 100 * self.results >= self.weak

    def add(self, other: "Tally") -> None:
        for name in ("examples", "calls_judged", "results", "weak"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("judged", "excused", "excused_quantities", "steered", "unrun", "features", "regimes"):
            getattr(self, name).update(getattr(other, name))
        for question, answers in other.behaviour.items():
            self.behaviour.setdefault(question, set()).update(answers)
        if other.worst and (self.worst is None or other.worst.share > self.worst.share):
            self.worst = other.worst
        merge_maps(self.maps, other.maps)
