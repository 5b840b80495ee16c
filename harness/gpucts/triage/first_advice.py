"""The advice in a drafted entry: as much of it as follows from the failure."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from gpucts.engine.health import Unusable
from gpucts.engine.results import Failure
from gpucts.engine.tester import Tester
from gpucts.host import Unsupported
from gpucts.known import advice
from gpucts.known.entries import KnownDefect
from gpucts.subsystem import Property, Subsystem

_IMPACT_OF_KIND = {"crash": "crash", "hang": "crash", "exception": "wrong-refusal"}
_LONGEST_EXAMPLE = 240


def keys(
    subsystem: Subsystem, failure: Failure, region: Mapping[str, Any], others: Iterable[KnownDefect]
) -> dict[str, Any]:
    """Leaves out what it cannot tell, since a wrong rating would mislead more than a missing one."""
    found = {
        "impact": _impact(subsystem, failure, others),
        "uses": [*dict.fromkeys(_uses(subsystem, region))],
        "example": failure.mismatches[0].headline[:_LONGEST_EXAMPLE],
    }
    return {key: value for key, value in found.items() if value}


def workaround(
    tester: Tester, checked: Property, failure: Failure, region: Mapping[str, Any]
) -> dict[str, str]:
    """Advises a plain eager call, if the defect needs a mode and the failing input passes without it."""
    plain = checked.in_eager(failure.call)
    if plain and "eager" not in region.get("mode", "eager"):
        with suppress(Unsupported, Unusable):
            result = tester.attempt(checked, plain)
            if not result.failure and result.tally.results:
                return {"workaround": "Make this call in plain eager mode."}
    return {}


def _impact(subsystem: Subsystem, failure: Failure, others: Iterable[KnownDefect]) -> str:
    if failure.kind in _IMPACT_OF_KIND:
        return _IMPACT_OF_KIND[failure.kind]
    mismatch = failure.mismatches[0]
    if mismatch.problem is None:  # without a dtype, a number may be a count of bytes
        return "wrong-result" if mismatch.allowed is not None and "dtype" in subsystem.facts else ""
    # Entries that allow the same problem have rated it.
    alike = {other.advice.impact for other in others if other.ceiling.describes("", mismatch.problem)}
    alike.discard(advice.UNRATED)
    return alike.pop() if len(alike) == 1 else ""


def _uses(subsystem: Subsystem, region: Mapping[str, Any]) -> Iterator[str]:
    """Yields only what every input in the region uses, since each word narrows who is warned."""
    if subsystem.name in advice.USES:
        yield subsystem.name
    for name, condition in region.items():
        values = condition if isinstance(condition, list) else [condition]
        if name == "dtype":
            if {*values} < {*advice.DTYPES}:
                yield from values
        elif name in advice.USES and condition is True:
            yield name
        elif name in subsystem.facts and not isinstance(condition, dict):
            first, *rest = {subsystem.facts[name].uses.get(value) for value in values}
            if first and not rest:
                yield first
