"""The properties of segment_reduce, and what a device must reach."""

from dataclasses import replace
from functools import partial
from typing import Any

from gpucts.host import Call
from gpucts.subsystem import Property, Shape, Subsystem
from gpucts.workers import WorkerSpec
from gpucts_cases.kits import modes, operators
from gpucts_cases.segment_reduce import calls, facts, judge, regimes, script, shrink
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


def _property(name: str, shape: type[Shape], simpler: Any, module: str = "special", **more: Any) -> Property:
    """Its functions in the worker and in the judge are named after it."""
    run, more = (
        f"{__package__}.worker.{module}:run_{name}",
        {"ask_cpu": True, "shape": shape, "script": script.write, **more},
    )
    return Property(name, run, getattr(judge, name), calls.describe, simpler, facts.of_call, **more)


def _worker_for_tiles(call: Call) -> WorkerSpec:
    """The data, their gradient, and less than as much again for the index and the outputs."""
    data = call["data"].size * call["tiles"] * FORMATS[call["dtype"]].itemsize
    return WorkerSpec(exclusive=calls.is_huge(call), memory=3 * data)


REDUCTION = modes.extended(_property("reduction", calls.VALID, shrink.simpler, "reduction"))
DIFFERENCES = _property("differences", calls.DIFFERENCES, shrink.simpler)
FAULTING_FLAWS = ("offsets_outside", "offsets_fall", "negative_length", "index_on_cpu")
"""A kernel that is handed one of these meets a device-side assert, or an address of the host."""
INVALID = replace(
    modes.extended(_property("invalid", calls.INVALID, shrink.fewer_options, stateful=True)),
    faulting=lambda call, backend: calls.flaw(call) in FAULTING_FLAWS,
)
FEATURE = modes.extended(_property("feature", calls.FEATURE, shrink.fewer_options))
TILED = _property("tiled", calls.TILED, shrink.fewer_tiles, worker=_worker_for_tiles, ask_cpu=False)

_PROPERTIES = [REDUCTION, DIFFERENCES, INVALID, FEATURE, TILED]
_survey = partial(operators.survey, regimes=regimes.REGIMES)
SUBSYSTEM = Subsystem(
    "segment_reduce",
    _PROPERTIES,
    _survey,
    facts.FACTS,
    features=_FEATURES,
    quantities=_QUANTITIES,
    lane=modes.lane,
)
