"""How a subsystem reads what was stored in version 1 of the reproducer and known-defect formats."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gpucts.host import Call

_LEAST_OVERLAP = 4
"""In characters. Less would match by chance."""


@dataclass(frozen=True)
class Upgrade:
    call: Callable[[str, Call], Call] = lambda property_name, call: call
    """Rewrites a call of the named property. It may raise any error for one that is malformed."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """The present name of each fact that was renamed."""
    phrases: Mapping[str, str] = field(default_factory=dict)
    """The present wording of each part of a failure's message that was reworded."""
    fact_values: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By the present name of a fact, the present spelling of each of its values that was renamed."""

    def condition_on(self, fact: str, condition: object) -> object:
        """Returns a region's condition on this fact, with the values that it names brought up to date."""
        if isinstance(condition, list):
            return [self.condition_on(fact, each) for each in condition]
        if isinstance(condition, str):
            return self.fact_values.get(fact, {}).get(condition.strip().casefold(), condition)
        return condition

    def wordings_of(self, text: str) -> tuple[str, ...]:
        """`text` is any part of an earlier message. Returns what that part may read like now."""
        wordings = [text]
        for old, new in self.phrases.items():
            wordings += [reworded for each in wordings for reworded in _reworded(each, old, new)]
        return tuple(dict.fromkeys(wordings))


def _reworded(text: str, old: str, new: str) -> Iterator[str]:
    if old in text:
        yield text.replace(old, new)
    elif text in old:
        if text not in new:
            yield new
    else:
        for length in range(_LEAST_OVERLAP, min(len(text), len(old))):
            if text.startswith(old[-length:]):
                yield new + text[length:]
            if text.endswith(old[:length]):
                yield text[:-length] + new
