"""Invalid inputs, which torch must reject, and optional features, which it may reject."""

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.kits.implementations import torch_only
from gpucts_cases.segment_reduce import calls
from gpucts_cases.segment_reduce.generate import special
from gpucts_cases.segment_reduce.subsystem import FAULTING_FLAWS, FEATURE, INVALID
from gpucts_reference.segment_reduce import IDENTITIES

FLAWS = [
    pytest.param(flaw, marks=[pytest.mark.faults_gpu] if flaw in FAULTING_FLAWS else [])
    for flaw in special.FLAWS
]
FEATURES = [
    pytest.param(name, marks=[torch_only] if name == "integer_data" else []) for name in calls.FEATURES
]


@torch_only
@pytest.mark.parametrize("flaw", FLAWS)
def test_invalid(check: Check, flaw: str) -> None:
    """Without `unsafe=True`, an invalid input raises an exception. It neither crashes nor returns numbers."""
    backend = check.device.backend
    if flaw == "index_on_cpu" and backend == "cpu":
        pytest.skip("this needs the data on a GPU and the index on the CPU")
    if flaw == "lengths_wrap" and backend != "cpu":
        pytest.skip("this input could make a kernel read far out of bounds, so it runs only on the CPU")
    check(INVALID, special.SEEDS.map(lambda seed: special.invalid(seed, flaw, backend)), Examples(40, 150))


@pytest.mark.parametrize("feature", FEATURES)
def test_unsupported(check: Check, feature: str) -> None:
    """A feature that torch lacks today either raises a clear error or gives the right values."""
    for reduce in IDENTITIES:
        check(FEATURE, special.features(feature, reduce), Examples(3, 20))
