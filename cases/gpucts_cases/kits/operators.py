"""What the subsystems of operators survey and judge alike, besides values."""

import re
from collections.abc import Sequence

from packaging.version import Version

from gpucts.devices import Device
from gpucts.host import Observation
from gpucts.regions import Fact
from gpucts.subsystem import Prober, Support
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases.kits import modes

HUGE = "past 2^31 elements"
FEATURES = (
    *("values", "gradients", "side effects", "deterministic mode", "refusals"),
    *("copy-on-write", "side stream", HUGE, *modes.MODES),
)
QUANTITIES = (
    *("side effects", "outcome", "refusal", "result", "traced shape", "traced dtype", "traced strides"),
    *("traced outcome", "shape used", "result used", "compiled", "capture"),
)
FACTS = {
    "tensor": Fact(str, "the one that a side effect befell; if traced, result or gradient"),
    **modes.FACTS,
}

_ACCIDENT = re.compile(
    r"internal assert|report a bug|device-side assert|assertion.*failed|\b(cuda|hip)( driver)? error"
    r"|(cu|hip|roc)[a-z]+_(status|error)_|illegal (memory|address|instruction)|launch fail"
    r"|out.?of.?memory|(can't|cannot) allocate|not enough memory|bad_alloc|\A\s*\Z",
    re.IGNORECASE,
)


def survey(device: Device, probe: Prober, regimes: Sequence[str]) -> Support:
    if device.stand_in and device.backend != "cpu":
        return Support("kernels do not run on a stand-in")
    abilities = probe(f"{__package__}.worker.modes:ask_abilities", {})
    cannot = modes.lacking(device, abilities["tools"])
    if device.backend == "cpu":
        cannot |= {"side stream": "the CPU has no streams", HUGE: "only tried in a GPU's memory"}
    lost = {} if abilities["copy-on-write"] else {"copy-on-write": "torch has _lazy_clone from 2.3 on"}
    if Version(device.environment["torch"]) < Version("2.3.0rc1"):
        return Support(cannot=cannot | lost, regimes=regimes)
    return Support(cannot=cannot, regimes=regimes, missing=lost)


def is_clean(message: str) -> bool:
    """Whether an exception is a decision against the call, and not an accident while carrying it out."""
    return not _ACCIDENT.search(message)


def judge_refusal(seen: Observation, verdict: Verdict, *, required: bool, context: str = "") -> None:
    """For what `tensors.outcome` saw."""
    verdict.cover("refusals")
    if required:
        verdict.equal("outcome", seen["outcome"], "an exception", context=context)
    if (message := seen.get("message")) is not None:
        with verdict.aside():
            unclean = f"not a clean one: {message}"
            verdict.expect("refusal", is_clean(message), unclean, at=("message",), got=message)


def judge_side_effects(seen: Observation, verdict: Verdict) -> None:
    """One by one, so that an entry which excuses one effect excuses no other."""
    effects = seen["side effects"]
    verdict.cover("side effects", *seen.get("also checked", ()))
    with verdict.aside():
        verdict.count(not effects, "checks")
        for effect in effects:
            message, test = f"side effects: {effect}", f"{effect!r} in got"
            mismatch = Mismatch("side effects", message, ("side effects",), (), effects, test)
            verdict.count(verdict.fail(mismatch, {"tensor": effect.split()[0]}), "checks")
