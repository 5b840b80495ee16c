"""How a driver's import takes the fd, against what its version announces."""

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict

_HIP_BY_VALUE_SINCE = (7, 1)


def judge_convention(call: Call, observation: Observation, verdict: Verdict) -> None:
    found, version = observation["convention"], observation["version"]
    attempts = "; ".join(f"by {way}: {outcome}" for way, outcome in observation["attempts"].items())
    verdict.record("the import takes the fd by", found)
    message = f"no way of passing the fd gives the exported contents ({attempts})"
    if verdict.expect("fd import", found != "none", message, at=("convention",), got=found):
        old_hip = observation["backend"] == "rocm" and tuple(version) < _HIP_BY_VALUE_SINCE
        context = f"a PyTorch that chooses by version cannot import on this runtime ({attempts})"
        verdict.equal(
            "fd convention", found, "pointer" if old_hip else "value", at=("convention",), context=context
        )
