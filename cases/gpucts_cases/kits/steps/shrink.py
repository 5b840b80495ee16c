"""Simpler programs. Leaving out a step also leaves out those that depend on it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.kits.shrinking import simpler_lists
from gpucts_cases.kits.steps.report import failing_step
from gpucts_cases.kits.steps.step import AnyStep, runnable, to_data


def simpler_programs(
    call: Call,
    mismatch: Mismatch,
    language: type[AnyStep],
    new_model: Callable[[], Any],
    rewrites: Callable[[list[AnyStep]], Iterable[list[AnyStep]]] = lambda steps: (),
) -> Iterator[Call]:
    """`rewrites` gives the language's own simplifications of a whole program, which are tried early."""
    steps = language.parse(call["steps"])
    candidates = chain(
        [steps[: failing_step(call, mismatch)]],
        rewrites(steps),
        simpler_lists(steps, lambda step: step.simpler()),
    )
    # Many candidates come to the same, or to nothing, once their dependent steps are gone.
    tried = {repr(steps), repr([])}
    for candidate in candidates:
        kept = runnable(candidate, new_model())
        if (key := repr(kept)) not in tried:
            tried.add(key)
            yield call | {"steps": to_data(kept)}
