import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build():
    """What `make build-rocm` made. tests/rocm/run names it, so under `make test-rocm` nothing skips."""
    if "GPUCTS_ROCM_BUILD" not in os.environ:
        pytest.skip("needs AMD's runtime and the vendors' headers: run `make test-rocm`")
    return Path(os.environ["GPUCTS_ROCM_BUILD"])
