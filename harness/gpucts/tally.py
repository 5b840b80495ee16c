"""What has been judged so far, for one call or summed over a case."""

from collections import Counter
from dataclasses import dataclass, field

from gpucts.record import ErrorMap, WorstError, merge_maps


@dataclass
class Tally:
    examples: int = 0
    judged: Counter[str] = field(default_factory=Counter)
    weak: int = 0
    excused: Counter[str] = field(default_factory=Counter)
    steered: Counter[str] = field(default_factory=Counter)
    regimes: Counter[str] = field(default_factory=Counter)
    behaviour: dict[str, set[str]] = field(default_factory=dict)
    worst: WorstError | None = None
    maps: dict[str, ErrorMap] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.examples += other.examples
        self.weak += other.weak
        self.judged.update(other.judged)
        self.excused.update(other.excused)
        self.steered.update(other.steered)
        self.regimes.update(other.regimes)
        for question, answers in other.behaviour.items():
            self.behaviour.setdefault(question, set()).update(answers)
        if other.worst and (self.worst is None or other.worst.share > self.worst.share):
            self.worst = other.worst
        merge_maps(self.maps, other.maps)
