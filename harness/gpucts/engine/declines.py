"""Runs an input on a user's own function, which may decline it wholly or in part."""

from collections.abc import Callable, Collection
from contextlib import suppress

from gpucts.engine.results import CallResult
from gpucts.host import Call, Unsupported
from gpucts.subsystem import Property
from gpucts.tally import Tally

_USUAL_LIMIT, _LIMIT_FOR_EACH_INPUT = 150, 40
_LIMIT_FOR_SUBSTITUTES = 40


class Declined(Unsupported):
    """The user's function does not take this input. Another input is generated in its place."""


def limit(wanted: int, tally: Tally, at_least: int = 0) -> int:
    """Returns how many declined inputs end the search for `wanted` ones. It is lower while none has run."""
    most = _LIMIT_FOR_EACH_INPUT * wanted
    return max(most, _USUAL_LIMIT, at_least) if tally.results else max(min(most, _USUAL_LIMIT), at_least)


def may_substitute(tally: Tally) -> bool:
    """Substitutes are futile in a case whose dtype or operation the function never takes."""
    return bool(tally.results) or tally.declined.total() < _LIMIT_FOR_SUBSTITUTES


def run_accepted_parts(
    checked: Property, call: Call, names: Collection[str], run: Callable[[Call], CallResult]
) -> CallResult:
    """Runs the call on the named functions or, if it is declined, those of its parts that are not."""
    if not names:
        return run(call)
    if checked.for_implementation is None:
        raise Unsupported("this input checks a convention of torch's, which --impl does not demand")
    try:
        return run(call := checked.for_implementation(call, names))
    except Declined as reason:
        tally, failure = Tally(), None
        for part in checked.parts(call):
            with suppress(Declined):
                result = run_accepted_parts(checked, part, names, run)
                tally.add(result.tally)
                if failure := result.failure:
                    break
        if not tally.inputs:
            raise
        tally.declined[str(reason)] = 1
        return CallResult(tally, failure)
