"""The feature probe and the checks that all operator subsystems share, apart from those of values."""

import re
from collections.abc import Sequence

from packaging.version import Version

from gpucts.devices import Device
from gpucts.host import Observation
from gpucts.regions import Fact
from gpucts.subsystem import Prober, Support
from gpucts.verdict import Verdict
from gpucts_cases.kits import implementations, modes
from gpucts_cases.kits.operator_problems import InputModified, LostCopyOnWrite, UnexpectedSideEffect, report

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
    "tensor": Fact(str, 'the tensor that a side effect hit; for traced metadata, "result" or "gradient"'),
    **modes.FACTS,
}

_INTERNAL_ERROR = re.compile(
    r"internal assert|report a bug|device-side assert|assertion.*failed|\b(cuda|hip)( driver)? error"
    r"|(cu|hip|roc)[a-z]+_(status|error)_|illegal (memory|address|instruction)|launch fail"
    r"|out.?of.?memory|(can't|cannot) allocate|not enough memory|bad_alloc|\A\s*\Z",
    re.IGNORECASE,
)
_SIDE_EFFECTS = {"lost_copy_on_write": LostCopyOnWrite, "modified": InputModified}
_PLACEHOLDER_TENSORS = {"not_repeatable": "a", "out_not_returned": "the"}
"""The fact `tensor` for effects that concern no one tensor. Sites' known-defect files hold these values."""


def survey(device: Device, probe: Prober, regimes: Sequence[str]) -> Support:
    """Finds out which features and modes this device and this torch support."""
    if device.stand_in and device.backend != "cpu":
        return Support("kernels do not run on a stand-in")
    abilities = probe(f"{__package__}.worker.modes:ask_abilities", {})
    cannot = modes.unsupported_modes(device, abilities["tools"])
    if device.backend == "cpu":
        cannot["side stream"] = "the CPU has no streams"
        cannot[HUGE] = "tensors of more than 2^31 elements are tested on GPUs only"
    missing = {}
    if not abilities["copy-on-write"]:
        reason = "torch._lazy_clone was not found; torch has it from 2.3 on"
        if Version(device.environment["torch"]) < Version("2.3.0rc1"):
            cannot["copy-on-write"] = reason
        else:
            missing["copy-on-write"] = reason
    support = Support(cannot=cannot, regimes=regimes, missing=missing)
    return implementations.support_of(support) if device.implementations else support


def is_clean(message: str) -> bool:
    """Tells whether torch's error text is a deliberate rejection of the input, not an internal error."""
    return not _INTERNAL_ERROR.search(message)


def judge_refusal(seen: Observation, verdict: Verdict, *, required: bool, context: str = "") -> None:
    """Checks what `tensors.outcome` saw. Any exception must be clean, and if `required` there must be one."""
    verdict.cover("refusals")
    if required:
        verdict.equal("outcome", seen["outcome"], "an exception", context=context)
    if (message := seen.get("message")) is not None:
        with verdict.aside():
            complaint = f"an internal error, where a clear rejection is expected: {message}"
            verdict.expect("refusal", is_clean(message), complaint, at=("message",), got=message)


def judge_side_effects(seen: Observation, verdict: Verdict) -> None:
    """Reports each side effect separately, so that a known defect which covers one hides no other."""
    sentences, details = seen["side effects"], seen.get("side effect details", {})
    verdict.cover("side effects", *seen.get("also checked", ()))
    with verdict.aside():
        if not sentences:
            verdict.count(1, "checks")
        for sentence in sentences:
            tensor, kind = details.get(sentence, ("", ""))
            problem_class = _SIDE_EFFECTS.get(kind, UnexpectedSideEffect)
            problem = problem_class(tensor=tensor, kind=kind, description=sentence)
            fact, test = _PLACEHOLDER_TENSORS.get(kind, tensor), f"{sentence!r} in got"
            report(verdict, problem, tensor=fact, at=("side effects",), got=sentences, still_wrong=test)
