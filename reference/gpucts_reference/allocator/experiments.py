"""Experiments: short uses of an empty allocator, whose readings follow from its documented options."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpucts_reference.allocator import Settings
from gpucts_reference.allocator.problems.experiments import WrongEffect
from gpucts_reference.allocator.problems.process import NotObserved
from gpucts_reference.problems import Problem

_ANY = 2**63


@dataclass(frozen=True)
class Allowed:
    """The values that a reading may have."""

    least: int
    most: int
    misreadings: Mapping[str, "Allowed"] = field(default_factory=dict)
    """What torch's known misreadings of an option would give, by name."""

    def __contains__(self, value: int) -> bool:
        return self.least <= value <= self.most


@dataclass(frozen=True)
class Unspecified:
    """A reading that nobody specifies. It is recorded, so that a change shows."""

    description: str


def exactly(value: int) -> Allowed:
    return Allowed(int(value), int(value))


def at_least(value: int) -> Allowed:
    return Allowed(value, _ANY)


def at_most(value: int) -> Allowed:
    return Allowed(-_ANY, value)


YES, NO = exactly(1), exactly(0)
Expectations = dict[str, Allowed | Unspecified]
"""By the name of a reading."""
Readings = dict[str, int]
AFTER_EACH: Expectations = {"bytes left allocated": NO, "bytes left reserved": NO}


@dataclass
class Setup:
    """All that one experiment passes on to the next."""

    settings: Settings
    native: bool = True
    """The allocator is torch's own, and not cudaMallocAsync."""
    changed_options: bool = False
    has_pinned: bool = False
    reserve_unknown: bool = False
    """The segment of pinned_reserve_segment_size_mb may be used up, or may never have been made."""


def check_readings(expected: Expectations, found: Readings) -> Iterator[Problem]:
    for name, allowed in expected.items():
        if name not in found:
            yield NotObserved(what=name)
        elif isinstance(allowed, Allowed) and (got := found[name]) not in allowed:
            yield WrongEffect(
                reading=name,
                got=got,
                least=None if allowed.least == -_ANY else allowed.least,
                most=None if allowed.most == _ANY else allowed.most,
                misreading=next((each for each, values in allowed.misreadings.items() if got in values), ""),
            )
