"""Calls that torch must refuse, and calls that it may."""

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.segment_reduce import calls
from gpucts_cases.segment_reduce.generate import special
from gpucts_cases.segment_reduce.subsystem import FAULTING_FLAWS, FEATURE, INVALID
from gpucts_reference.segment_reduce import IDENTITIES

FLAWS = [
    pytest.param(flaw, marks=[pytest.mark.faults_gpu] * (flaw in FAULTING_FLAWS)) for flaw in special.FLAWS
]


@pytest.mark.parametrize("flaw", FLAWS)
def test_invalid(check: Check, flaw: str) -> None:
    """In safe mode, invalid input gets an exception, not a crash or a number."""
    backend = check.device.backend
    if flaw == "index_on_cpu" and backend == "cpu":
        pytest.skip("needs two devices")
    if flaw == "lengths_wrap" and backend != "cpu":
        pytest.skip("could send a pointer far outside our buffers, so it runs on the CPU only")
    check(INVALID, special.SEEDS.map(lambda seed: special.invalid(seed, flaw, backend)), Examples(40, 150))


@pytest.mark.parametrize("feature", calls.FEATURES)
def test_unsupported(check: Check, feature: str) -> None:
    """What torch does not support today is refused cleanly, or else right."""
    for reduce in IDENTITIES:
        check(FEATURE, special.features(feature, reduce), Examples(3, 20))
