"""The toolchain subsystem on both vendors' real compilers, with no card."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucts_cases.kits.worker.rtc import CompileError, Compiler
from gpucts_cases.toolchain.worker.kernels import KERNELS, source_of

FAULTS = Path(__file__).resolve().parents[2] / "mutants/faults/toolchain.py"
CONSTRUCTS = "toolchain.compile_only.gfx942.constructs"


@pytest.fixture(scope="module")
def nvrtc(build):
    folder = build / "cuda-13.0/nvidia/cu13/lib"
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.13.0"))
    return Compiler("cuda", str(folder / "libnvrtc.so.13"))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_nvrtc_compiles_every_kernel(nvrtc, architecture):
    for kernel in KERNELS:
        assert nvrtc.compile(source_of(kernel), architecture).startswith(b"\x7fELF")


def test_a_card_newer_than_nvrtc_gets_ptx(nvrtc):
    assert b".entry evaluate_float32" in nvrtc.compile(source_of("exp"), "sm_990")


def test_nvrtc_shows_its_log(nvrtc):
    with pytest.raises(CompileError, match='identifier "missing" is undefined'):
        nvrtc.compile("__device__ int f() { return missing; }", "sm_90")


def test_a_compile_error_fails_with_the_log_and_its_script_passes_on_a_sound_compiler(suite, runtime):
    suite.environment["GPUCTS_FAULT"] = f"{FAULTS}:local_static_not_emitted"
    suite.gpucts("run", "--device=rocm:0", f"--driver-library={runtime}", "-k", CONSTRUCTS, status=1)
    result = suite.results("rocm-0")[CONSTRUCTS]
    assert result["outcome"] == "failed"
    assert "ld.lld: error: undefined" in result["message"]
    script = (suite.reports / result["reproducer"]).with_suffix(".py")
    assert "gfx942" in subprocess.check_output([sys.executable, "-I", script, "rocm", runtime], text=True)


def test_on_the_cpu_an_installed_hiprtc_is_checked_as_compile_only(suite, runtime):
    installed = suite.folder / "lib/libhiprtc.so"  # alone, since ld cannot load the C library beside it
    installed.parent.mkdir()
    installed.symlink_to(runtime.parent / "lib/libhiprtc.so")
    suite.environment["LD_LIBRARY_PATH"] = f"{os.environ['LD_LIBRARY_PATH']}:{installed.parent}"
    suite.run("-k", f"{CONSTRUCTS} or toolchain.construct.static_table", status=0)
    results = suite.results()
    assert results[CONSTRUCTS]["judged"]["modules compiled only"] == 5
    assert results[CONSTRUCTS]["stand_in"] == "compile-only (no GPU)"
    assert results["toolchain.construct.static_table"]["outcome"] == "skipped"
