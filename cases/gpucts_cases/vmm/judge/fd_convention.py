"""How a driver's import takes the fd, against what its version announces."""

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict

_HIP_CHANGES_IN = (7, 0)
"""Earlier releases take a pointer, and later ones the value. 7.0 got the change as a backport."""


def judge_convention(call: Call, observation: Observation, verdict: Verdict) -> None:
    found, version = observation["convention"], observation["version"]
    attempts = "; ".join(f"by {way}: {outcome}" for way, outcome in observation["attempts"].items())
    verdict.record("the import takes the fd by", found)
    message = f"no way of passing the fd gives the exported contents ({attempts})"
    if verdict.expect("fd import", found != "none", message, at=("convention",), got=found):
        hip = tuple(version) if observation["backend"] == "rocm" else None
        if hip == _HIP_CHANGES_IN:
            return
        old_hip = hip is not None and hip < _HIP_CHANGES_IN
        context = f"a PyTorch that chooses by version cannot import on this runtime ({attempts})"
        verdict.equal(
            "fd convention", found, "pointer" if old_hip else "value", at=("convention",), context=context
        )
