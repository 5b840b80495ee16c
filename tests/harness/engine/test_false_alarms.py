"""What a user's shell or scheduler does to a run is never blamed on torch."""

import os
import signal
import time
from contextlib import suppress

import pytest

SINGLE = "hypot.values.float32"


@pytest.mark.parametrize(("options", "optimize"), [([], "1"), (["-n2", "-Werror"], "")])
def test_warnings_stay_warnings_and_asserts_stay_in(site, options, optimize):
    site.plant("import warnings; warnings.warn('deprecated'); 1 / __debug__")
    site.edit("subsystem.py", "    x, y = call", "    call['x'] / 0\n    x, y = call")
    site.environment |= {"PYTHONWARNINGS": "error", "PYTHONOPTIMIZE": optimize}
    site.run(*options, status=0)


def test_variables_that_change_what_torch_does_are_recorded(site):
    site.environment |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TORCH_HUB_TOKEN": "secret"}
    site.run("-k", SINGLE, status=0)
    recorded = site.record()["environment"]
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING=1" in recorded["variables"]
    assert "secret" not in str(recorded)


def test_a_job_that_is_suspended_for_longer_than_the_timeout_has_not_hung(site):
    def signal_the_job(number):
        for pid in site.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    site.plant("""
        if not os.path.exists("busy"):
            pathlib.Path("busy").touch()
            for _ in range(100):
                time.sleep(0.02)
    """)
    with site.start("run", "--device=cpu", "-k", SINGLE, "--call-timeout=5") as run:
        site.wait_for((site.folder / "busy").exists)
        signal_the_job(signal.SIGSTOP)
        time.sleep(6)
        signal_the_job(signal.SIGCONT)
        output, _ = run.communicate()
    assert run.returncode == 0, output
