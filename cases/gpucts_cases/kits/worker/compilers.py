"""Finds out whether the host has what torch.compile needs, without relying on torch.compile itself."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import torch

from gpucts.host import Host

_OLDEST_UNSUPPORTED_PYTHON = (3, 13)
"""Every torch release whose compiler we test supports the Python versions before this one."""
_PYTHON_REFUSED = re.compile(r"not supported on Python|Python \S+ not yet supported")


def torch_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def available_tools() -> dict[str, bool]:
    switches = [os.environ.get(name, "0") for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")]
    return {
        "Dynamo": not any(re.fullmatch("1|true", value, re.IGNORECASE) for value in switches),
        "a C++ compiler": bool(shutil.which(os.environ.get("CXX", "g++"))),
        "a C compiler": bool(shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")),
        "Triton": find_spec("triton") is not None,
    }


def cause_in_host(error: BaseException, host: Host, generates_code: bool, has_bfloat16: bool) -> str | None:
    """Returns what the host lacks, if that can explain why a mode raised `error`."""
    if sys.version_info >= _OLDEST_UNSUPPORTED_PYTHON and _PYTHON_REFUSED.search(str(error)):
        return f"this torch cannot compile on Python {sysconfig.get_python_version()}"
    if not generates_code:
        return None
    return _why_no_cpp() if host.backend == "cpu" else _why_no_triton(host, has_bfloat16)


def _why_no_cpp() -> str | None:
    if find_spec("setuptools") is None:
        return "inductor needs setuptools, which is not installed"
    standard = "c++20" if torch_release() >= (2, 12) else "c++17"
    command = [os.environ.get("CXX", "g++"), "-fsyntax-only", "-fopenmp", f"-std={standard}", "-xc++", "-"]
    command += ["-I", sysconfig.get_path("include")]
    source = "#include <Python.h>\n#include <omp.h>\n"
    compiled = subprocess.run(command, input=source, capture_output=True, errors="replace")
    if not compiled.returncode:
        return None
    return f"{command[0]} cannot compile {standard} with OpenMP and Python's headers: {compiled.stderr:.200}"


def _why_no_triton(host: Host, has_bfloat16: bool) -> str | None:
    least = 8 if has_bfloat16 else 7
    if host.backend == "cuda" and torch.cuda.get_device_capability(host.index)[0] < least:
        reason = f"inductor needs compute capability {least}.0"
        return f"{reason} for bfloat16" if has_bfloat16 else reason
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:  # Triton builds a module here, which needs a compiler, headers and the driver
        return f"Triton cannot start on this host: {error!r:.200}"
    return None
