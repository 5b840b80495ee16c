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
    """HIP 7.2, in whose interpreter these tests run."""
    return build / "7.2/libamdhip64.so"


@pytest.fixture(scope="session")
def bridged(build):
    """The interpreter whose stock CUDA torch runs on that HIP."""
    return build / "7.2/torch/bin/python"


@pytest.fixture
def suite(site, build):
    """A site that runs the real cases."""
    folders = ("mutants/site", "harness", "reference", "cases")
    site.environment["PYTHONPATH"] = os.pathsep.join(str(ROOT / folder) for folder in folders)
    return site
