import numpy as np
import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts.host import Call
from gpucts_cases.hypot.subsystem import VALUES


def points(dtype: str, size: int, seed: int) -> Call:
    x, y = np.random.default_rng(seed).uniform(-1000, 1000, (2, size)).astype(dtype)
    return {"x": x, "y": y}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values(check: Check, dtype: str) -> None:
    """Each result is within 4 ulp of the true length."""
    calls = st.builds(points, st.just(dtype), st.integers(1, 300), st.integers(0, 2**32))
    check(VALUES, calls, Examples(smoke=20, nightly=500), fixed=[points(dtype, size, 0) for size in (32, 33)])
