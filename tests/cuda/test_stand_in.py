"""What the stand-in promises to those who test on it."""

import os
import signal
import subprocess
import sys

import pytest

from gpucts.worker.linux import memfd_create

ON_THE_DRIVER = """
import os, sys
from gpucts_cases.driver import Driver
MIB = 1 << 20
driver = Driver("cuda", "libcuda.so.1")
"""
FREE = "print(driver.memory_info()[0] // MIB)"


@pytest.fixture
def start(python):
    """Starts programs on cards of this test's own. They end with their standard input."""
    cards = memfd_create("cards")
    environment = os.environ | {
        "GPUCTS_STAND_IN_FILE": f"/proc/{os.getpid()}/fd/{cards}",
        "GPUCTS_STAND_IN_MIB": "1000",
        "GPUCTS_STAND_IN_CONTEXT_MIB": "100",
    }

    def start(program, with_torch=False, **settings):
        command = (
            [python, "-c", "import torch\n" + program]
            if with_torch
            else [sys.executable, "-c", ON_THE_DRIVER + program]
        )
        variables = environment | {f"GPUCTS_STAND_IN_{name}": value for name, value in settings.items()}
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        return subprocess.Popen(command, env=variables, text=True, stderr=subprocess.STDOUT, **pipes)

    yield start
    os.close(cards)


def output(process):
    return process.communicate(timeout=120)[0].strip()


def tenant(start, program, **settings):
    process = start(f"{program}\nprint('ready', flush=True)\nsys.stdin.read()", **settings)
    assert process.stdout.readline() == "ready\n"
    return process


def test_processes_share_the_capacity_and_a_killed_one_gives_back_its_part(start):
    with tenant(start, "driver.malloc(600 * MIB)") as other:
        assert output(start(FREE)) == "200"
        assert "CUDA_ERROR_OUT_OF_MEMORY" in output(start("driver.create(202 * MIB)"))
        other.kill()
    assert output(start(FREE)) == "900"


def test_a_context_needs_room(start):
    with tenant(start, "driver.malloc(850 * MIB)"):
        assert "cuDevicePrimaryCtxRetain returned 2 (CUDA_ERROR_OUT_OF_MEMORY)" in output(start(""))


def test_an_exported_fd_or_an_import_alone_keeps_memory_in_use(start):
    steps = [
        "fd = driver.export_fd(handle := driver.create(200 * MIB, shareable=True)); driver.release(handle)",
        "handle = driver.import_fd(fd); os.close(fd)",
        "driver.release(handle)",
    ]
    assert output(start("\n".join(f"{step}; {FREE}" for step in steps))).split() == ["700", "700", "900"]


def test_a_card_in_exclusive_mode_takes_one_process_at_a_time(start):
    with tenant(start, "", HOST="exclusive"):
        assert "46 (CUDA_ERROR_DEVICE_UNAVAILABLE)" in output(start("", HOST="exclusive"))
    assert output(start("print(driver.attribute(20))", HOST="exclusive")) == "3"


def test_it_poses_as_a_client_of_mps(start):
    assert [output(start("print(driver.attribute(133))", HOST=host)) for host in ("mps", "")] == ["1", "0"]


def test_on_a_mig_slice_torch_asserts_where_it_would_be_out_of_memory(start):
    program = "print(torch.cuda.get_device_name()); torch.empty(1 << 30, device='cuda')"
    printed = output(start(program, with_torch=True, HOST="mig"))
    assert " MIG " in printed
    assert "NVML_SUCCESS == r INTERNAL ASSERT FAILED" in printed


@pytest.mark.parametrize(
    ("program", "settings", "complaint"),
    [
        ("driver.load(b'')", {}, "cuModuleLoadData is not implemented"),
        ("driver.attribute(1)", {}, "cuDeviceGetAttribute for attribute 1 is not implemented"),
        ("", {"HOST": "laptop"}, "this value of GPUCTS_STAND_IN_HOST is not implemented"),
        ("", {"MIB": "8G"}, "GPUCTS_STAND_IN_MIB=8G is not a whole number"),
        ("torch.ones(1, device='cuda') + 1", {"with_torch": True}, "cudaLaunchKernel for the kernel _ZN2at"),
    ],
)
def test_what_it_cannot_do_ends_the_process_with_the_reason(start, program, settings, complaint):
    assert complaint in output(process := start(program, **settings))
    assert process.returncode == -signal.SIGABRT
