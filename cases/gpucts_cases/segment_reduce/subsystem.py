"""The properties of segment_reduce, and what a device must reach."""

from functools import partial

from gpucts.devices import Device
from gpucts.subsystem import Prober, Property, Subsystem, Support
from gpucts.workers import WorkerSpec
from gpucts_cases.segment_reduce import calls, facts, judges, regimes, shrink

_property = partial(Property, describe=calls.describe, facts=facts.of_call, ask_cpu=True)
_SPECIAL = f"{__package__}.device_special"

REDUCTION = _property(
    "reduction", f"{__package__}.device:run_reduction", judges.reduction, simpler=shrink.simpler
)
DIFFERENCES = _property(
    "differences", f"{_SPECIAL}:run_differences", judges.differences, simpler=shrink.simpler
)
INVALID = _property(
    "invalid", f"{_SPECIAL}:run_invalid", judges.invalid, simpler=shrink.fewer_options, stateful=True
)
FEATURE = _property("feature", f"{_SPECIAL}:run_feature", judges.feature, simpler=shrink.fewer_options)
TILED = _property(
    "tiled",
    f"{_SPECIAL}:run_tiled",
    judges.tiled,
    simpler=shrink.fewer_tiles,
    worker=lambda call: WorkerSpec(exclusive=calls.is_huge(call)),
    ask_cpu=False,
)


def survey(device: Device, probe: Prober) -> Support:
    can = ["values", "gradients", "finite differences", "side effects", "invalid input"]
    needs_gpu = {
        "side stream": "the CPU has no streams",
        "past 2^31 elements": "only tried in a GPU's memory",
    }
    if device.backend == "cpu":
        return Support(can=can, cannot=needs_gpu, regimes=regimes.REGIMES)
    return Support(can=[*can, *needs_gpu], regimes=regimes.REGIMES)


SUBSYSTEM = Subsystem(
    "segment_reduce", [REDUCTION, DIFFERENCES, INVALID, FEATURE, TILED], survey, facts.FACTS
)
