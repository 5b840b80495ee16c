"""What torch.compile needs of the host. Nothing here asks torch.compile itself, which may be broken."""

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
"""Every release whose compiler we check supports those before it."""
_PYTHON_REFUSED = re.compile(r"not supported on Python|Python \S+ not yet supported")


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def tools_at_hand() -> dict[str, bool]:
    switches = [os.environ.get(name, "0") for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")]
    return {
        "Dynamo": not any(re.fullmatch("1|true", value, re.IGNORECASE) for value in switches),
        "a C++ compiler": bool(shutil.which(os.environ.get("CXX", "g++"))),
        "a C compiler": bool(shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")),
        "Triton": find_spec("triton") is not None,
    }


def cause_in_host(error: BaseException, host: Host, generates_code: bool, has_bfloat16: bool) -> str | None:
    """What the host lacks, if that can explain why a mode has raised `error`."""
    if sys.version_info >= _OLDEST_UNSUPPORTED_PYTHON and _PYTHON_REFUSED.search(str(error)):
        return f"this torch cannot compile on Python {sysconfig.get_python_version()}"
    if not generates_code:
        return None
    return _why_no_cpp() if host.backend == "cpu" else _why_no_triton(host, has_bfloat16)


def _why_no_cpp() -> str | None:
    if find_spec("setuptools") is None:
        return "inductor needs setuptools, which is not installed"
    standard = "c++20" if release() >= (2, 12) else "c++17"
    command = [os.environ.get("CXX", "g++"), "-fsyntax-only", "-fopenmp", f"-std={standard}", "-xc++", "-"]
    command += ["-I", sysconfig.get_path("include")]
    source = "#include <Python.h>\n#include <omp.h>\n"
    ended = subprocess.run(command, input=source, capture_output=True, errors="replace")
    if not ended.returncode:
        return None
    return f"{command[0]} cannot compile {standard} with OpenMP and Python's headers: {ended.stderr:.200}"


def _why_no_triton(host: Host, has_bfloat16: bool) -> str | None:
    least = 8 if has_bfloat16 else 7
    if host.backend == "cuda" and torch.cuda.get_device_capability(host.index)[0] < least:
        return f"inductor needs compute capability {least}.0{' for bfloat16' * has_bfloat16}"
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:  # it builds a module, for which it needs a compiler, headers and the driver
        return f"Triton cannot start on this host: {error!r:.200}"
    return None
