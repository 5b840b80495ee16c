"""The properties of igamma and igammac, and what a device can check."""

from functools import partial

from gpucts.devices import Device
from gpucts.subsystem import Prober, Property, Subsystem, Support
from gpucts.workers import WorkerSpec
from gpucts_cases.igamma import calls, facts, generate, judges, laws, refusals, regimes
from gpucts_reference.formats import FORMATS

_property = partial(Property, describe=calls.describe, facts=facts.of_call, ask_cpu=True)
_RUN_VALUES = f"{__package__}.device:run_values"

VALUES = _property("values", _RUN_VALUES, judges.values, simpler=calls.simpler)
LAWS = _property("laws", _RUN_VALUES, laws.laws, simpler=calls.fewer_rows)
DIFFERENCES = _property("differences", _RUN_VALUES, laws.differences, simpler=calls.fewer_rows)
ATTEMPT = _property("attempt", f"{__package__}.device_refusals:run_attempt", refusals.judge)
TILED = _property(
    "tiled",
    f"{__package__}.device:run_tiled",
    judges.tiled,
    simpler=calls.fewer_tiles,
    worker=lambda call: WorkerSpec(exclusive=call["tiles"] * call["a"].size > 2**27),
    ask_cpu=False,
)


def survey(device: Device, probe: Prober) -> Support:
    can = ["values", "gradients", "finite differences", "laws", "call forms", "side effects", "refusals"]
    optional = {"side stream": "the CPU has no streams", "past 2^31 elements": "only tried in a GPU's memory"}
    cannot = optional if device.backend == "cpu" else {}
    # The CPU has both 16-bit types, so losing one there is a failure, not a skip.
    for dtype in ("float16", "bfloat16") if device.backend != "cpu" else ():
        if message := probe(ATTEMPT.run, generate.attempt(dtype, "P")).get("message"):
            cannot[dtype] = f"torch refuses it here: {message}"
    can += [feature for feature in (*optional, "float16", "bfloat16") if feature not in cannot]
    lacking = " ".join(dtype for dtype in FORMATS if dtype in cannot)
    findings = {"igamma lacks": lacking} if lacking else {}
    return Support(can=can, cannot=cannot, findings=findings, regimes=regimes.REGIMES)


SUBSYSTEM = Subsystem("igamma", [VALUES, LAWS, DIFFERENCES, ATTEMPT, TILED], survey, facts.FACTS)
