import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build():
    """What `make build-rocm` made. tests/rocm/run names it, so under `make test-rocm` nothing skips."""
    if "GPUCTS_ROCM_BUILD" not in os.environ:
        pytest.skip("needs AMD's runtime and the vendors' headers: run `make test-rocm`")
    return Path(os.environ["GPUCTS_ROCM_BUILD"])


@pytest.fixture(scope="session")
def runtime(build):
    return build / "runtime/lib/libamdhip64.so"


@pytest.fixture
def suite(site, build):
    """A site that runs the real cases."""
    folders = ("mutants/site", "harness", "reference", "cases")
    site.environment["PYTHONPATH"] = os.pathsep.join(str(ROOT / folder) for folder in folders)
    return site
