"""The properties of segment_reduce, and its subsystem."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from gpucts.host import Call
from gpucts.subsystem import Property, Shape, Subsystem
from gpucts.workers import WorkerSpec
from gpucts_cases.kits import implementations, modes, operator_problems, operators
from gpucts_cases.kits.timing import with_timing
from gpucts_cases.segment_reduce import calls, conventions, facts, judge, regimes, script, shrink
from gpucts_cases.segment_reduce.timing import TIMED, TIMED_FACTS
from gpucts_reference.formats import FORMATS

_FEATURES = (*operators.FEATURES, "finite differences", "invalid input")
_QUANTITIES = (
    "output",
    "grad",
    "shape of output",
    "shape of grad",
    "change predicted by grad",
    *operators.QUANTITIES,
)


def _property(
    name: str, shape: type[Shape], simpler: Any, module: str = "special", **options: Any
) -> Property:
    """Returns the property that runs `worker.MODULE.run_NAME` and checks it with `judge.NAME`."""
    default = Property(
        name,
        run=f"{__package__}.worker.{module}:run_{name}",
        judge=getattr(judge, name),
        describe=calls.describe,
        simpler=simpler,
        facts=facts.of_call,
        shape=shape,
        ask_cpu=True,
        script=script.write,
        operation=lambda call: call["reduce"],
        for_implementation=conventions.unambiguous,
        substitutes=conventions.plainer if name in ("reduction", "tiled") else lambda call: (),
    )
    return replace(default, **options)


def _worker_for_tiles(call: Call) -> WorkerSpec:
    """Asks for three times the data's size: for the data, the gradient, and the index and outputs."""
    data = call["data"].size * call["tiles"] * FORMATS[call["dtype"]].itemsize
    return WorkerSpec(exclusive=calls.is_huge(call), memory=3 * data)


def _forward_in_mode(call: Call) -> Iterable[Call]:
    """The eager forward pass has its own cases, but a mode has one case for both passes."""
    return implementations.forward_alone(call) if "mode" in call and not modes.needs_backward(call) else ()


REDUCTION = modes.with_modes(
    _property("reduction", calls.VALID, shrink.simpler, "reduction", parts=_forward_in_mode)
)
DIFFERENCES = _property("differences", calls.DIFFERENCES, shrink.simpler)
FAULTING_FLAWS = ("offsets_outside", "offsets_fall", "negative_length", "index_on_cpu")
"""A kernel that is given one of these hits a device-side assert, or reads a host address."""
INVALID = replace(
    modes.with_modes(_property("invalid", calls.INVALID, shrink.fewer_options, stateful=True)),
    faulting=lambda call, backend: calls.flaw(call) in FAULTING_FLAWS,
    for_implementation=None,
)
FEATURE = modes.with_modes(_property("feature", calls.FEATURE, shrink.fewer_options))
TILED = _property(
    "tiled",
    calls.TILED,
    shrink.fewer_tiles,
    worker=_worker_for_tiles,
    ask_cpu=False,
    parts=implementations.forward_alone,
)

_PROPERTIES = [REDUCTION, DIFFERENCES, INVALID, FEATURE, TILED]
_survey = partial(operators.survey, regimes=regimes.REGIMES)
_UNTIMED = Subsystem(
    "segment_reduce",
    _PROPERTIES,
    _survey,
    facts.FACTS,
    features=_FEATURES,
    quantities=_QUANTITIES,
    lane=modes.worker_group,
    problems=operator_problems.PROBLEMS,
    upgrade=operator_problems.UPGRADE,
    replaceable=["segment_reduce"],
)
SUBSYSTEM = with_timing(_UNTIMED, TIMED, TIMED_FACTS)
