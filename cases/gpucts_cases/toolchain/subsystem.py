"""The properties of the runtime compiler, and what a device can check."""

from functools import partial

from gpucts.devices import Device
from gpucts.host import Unsupported
from gpucts.subsystem import Prober, Property, Subsystem, Support
from gpucts.workers import WorkerSpec
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.toolchain import calls, facts, judge, shrink
from gpucts_cases.toolchain.worker.launch import compile_for_amd, evaluate, identify

_WORKER = WorkerSpec(ONE_STREAM)
_property = partial(Property, describe=calls.describe, facts=facts.of_call, worker=lambda call: _WORKER)
VALUES = _property("values", evaluate, judge.values, simpler=shrink.fewer_points, shape=calls.VALUES)
COMPILES = _property("compiles", compile_for_amd, judge.code_object, shape=calls.COMPILE)


def survey(device: Device, probe: Prober) -> Support:
    has_gpu = device.backend != "cpu" and not device.stand_in
    backend = "cuda" if device.backend == "cuda" else "rocm"
    if backend == "cuda" and not has_gpu:
        return Support("kernels do not run on a stand-in, and only hiprtc is checked without a GPU")
    try:
        findings = probe(identify, {"backend": backend})
    except Unsupported as reason:
        return Support(str(reason) if has_gpu else f"there is no GPU, and {reason}")
    if has_gpu:
        cannot = {"compile-only": "the kernels run on this GPU, so compiling them alone is not needed"}
        return Support(cannot=cannot, findings=findings, regimes=judge.COVERAGE_GOALS)
    stand_in = f"compile-only ({device.stand_in or 'no GPU'})"
    return Support(
        cannot={"kernels": "there is no GPU to run the kernels on"}, stand_in=stand_in, findings=findings
    )


_PROPERTIES, _FEATURES = [VALUES, COMPILES], ["kernels", "compile-only"]
SUBSYSTEM = Subsystem(
    "toolchain",
    _PROPERTIES,
    survey,
    facts.FACTS,
    needs_torch=False,
    features=_FEATURES,
    quantities=("result", "shape of result", "architecture", "dtypes"),
)
