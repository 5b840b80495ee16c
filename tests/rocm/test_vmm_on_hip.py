"""What a run of vmm on the first simulated GPU leaves out."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("architecture", ["gfx90a:sramecc+:xnack-", "gfx942"])
def test_the_copy_kernel_compiles(suite, runtime, architecture):
    program = (
        "import sys; from gpucts_cases.vmm.worker.kernel import compile_copy_kernel;"
        "sys.stdout.buffer.write(compile_copy_kernel(*sys.argv[1:]))"
    )
    command = [sys.executable, "-c", program, runtime, architecture]
    image = subprocess.check_output(command, env=suite.environment)
    assert image.startswith(b"\x7fELF")
    assert b"copy_words" in image


def test_the_second_gpu_has_the_first_as_its_peer(suite, runtime):
    suite.gpucts("run", "--device=rocm:1", f"--driver-library={runtime}", "-k", "vmm.peer_flags", status=0)
    assert suite.outcomes("rocm-1") == {"vmm.peer_flags": "passed"}
    assert suite.record("rocm-1")["environment"]["vmm.peer_card"] == "0"
