"""Calls that are a list of steps: seeding and shrinking them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from hypothesis import strategies as st

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.kits.shrinking import simpler_lists

SEEDS = st.integers(0, 2**64).filter(lambda seed: seed.bit_length() > 16)
"""Not the small ones, with which Hypothesis would begin every run."""

T = TypeVar("T")
Step = dict[str, Any]


def simpler_steps(
    call: Call, mismatch: Mismatch, plainer: Callable[[Step], Iterable[Step]]
) -> Iterator[list[Step]]:
    match mismatch.at:
        case ("steps", int(failed), *_) if failed + 1 < len(call["steps"]):
            yield call["steps"][: failed + 1]
    yield from simpler_lists(call["steps"], plainer)


def distinct(candidates: Iterable[list[T]], original: list[T]) -> Iterator[list[T]]:
    """Once impossible steps are dropped, many candidates come to the same, or to nothing."""
    tried = [original, []]
    for candidate in candidates:
        if candidate not in tried:
            tried.append(candidate)
            yield candidate
