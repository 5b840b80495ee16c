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
