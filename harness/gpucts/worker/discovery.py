"""Finds out which GPUs torch and the driver see. It runs in a worker that is discarded afterwards."""

import ctypes
import platform
import re
import sys
from pathlib import Path

from gpucts.host import Call, Host, Observation

_CUDA_CAPABILITY_ATTRIBUTES = (75, 76)


def _interpreter() -> dict[str, str]:
    return {"python": platform.python_version(), "interpreter": sys.executable}


def ask_torch(call: Call, host: Host) -> Observation:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return {"torch": None}
    if not hasattr(torch, "__version__"):  # an empty folder left by an uninstalled torch
        return {"torch": None}
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < tuple(call["oldest"]):
        return {"torch": str(torch.__version__)}
    backend = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
    found: Observation = {
        "backend": backend,
        "cards": [],
        "environment": {
            **_interpreter(),
            "torch": str(torch.__version__),
            "torch_commit": torch.version.git_version,
            "torch_toolkit": torch.version.hip or torch.version.cuda or "none",
        },
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
    }
    if backend == "rocm":
        # Not the same as the HIP version above. Older wheels name it only in their own version.
        local = re.search(r"\+rocm([\d.]*\d)", torch.__version__)
        found["environment"]["rocm"] = getattr(torch.version, "rocm", None) or (
            local[1] if local else "unknown"
        )
    if backend == "cpu" or not call["cards"]:
        return found
    try:
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return found | {"problem": str(error)}
    path = _loaded_library("libamdhip64" if backend == "rocm" else "libcuda")
    found["environment"]["torch_architectures"] = " ".join(torch.cuda.get_arch_list())
    return ask_library({"path": path}, host) | {"environment": found["environment"]}


def ask_library(call: Call, host: Host) -> Observation:
    found = _describe_library(call["path"]) | {"environment": _interpreter()}
    library = ctypes.CDLL(call["path"])
    prefix = "hip" if found["backend"] == "rocm" else "cu"
    count = ctypes.c_int()
    counter = library.hipGetDeviceCount if prefix == "hip" else library.cuDeviceGetCount
    if status := library[f"{prefix}Init"](0) or counter(ctypes.byref(count)):
        return found | {"cards": [], "problem": f"it finds no GPU (error {status})"}
    return found | {"cards": [_describe_gpu(library, prefix, index) for index in range(count.value)]}


def _loaded_library(stem: str) -> str:
    """Returns the path of the library that torch has loaded, from a wheel or from the system."""
    match = re.search(rf"/.*/{stem}(-\w+)?\.so[-.\w]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    if match is None:
        raise RuntimeError(f"torch has not loaded {stem}")
    return match[0]


def _describe_library(path: str) -> Observation:
    library = ctypes.CDLL(path)
    version = ctypes.c_int()
    if hasattr(library, "hipRuntimeGetVersion"):
        library.hipRuntimeGetVersion(ctypes.byref(version))
        major, rest = divmod(version.value, 10**7)
        backend, runtime = "rocm", f"{major}.{rest // 10**5}.{rest % 10**5}"
    elif hasattr(library, "cuDriverGetVersion"):
        library.cuDriverGetVersion(ctypes.byref(version))
        backend, runtime = "cuda", f"{version.value // 1000}.{version.value % 1000 // 10}"
    else:
        raise RuntimeError("it is neither a CUDA driver nor a HIP runtime")
    return {"backend": backend, "library": path, "runtime": runtime, "stand_in": _stand_in(library)}


def _stand_in(library: ctypes.CDLL) -> str | None:
    """Returns the name that a stand-in exports, whether it is this library or is preloaded beneath it."""
    for scope in (library, ctypes.CDLL(None)):
        if hasattr(scope, "gpucts_stand_in"):
            scope.gpucts_stand_in.restype = ctypes.c_char_p
            return str(scope.gpucts_stand_in().decode())
    return None


def _describe_gpu(library: ctypes.CDLL, prefix: str, index: int) -> dict[str, str]:
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    library[f"{prefix}DeviceGetName"](name, len(name), index)
    # Only the _v2 call gives each MIG slice its own UUID.
    (getattr(library, f"{prefix}DeviceGetUuid_v2", None) or library[f"{prefix}DeviceGetUuid"])(uuid, index)
    if prefix == "hip":
        # The struct changes between releases, but the architecture is its only text that starts with gfx.
        properties = ctypes.create_string_buffer(2**14)
        library.hipGetDeviceProperties(properties, index)
        match = re.search(rb"gfx[\w:+-]+", properties.raw[256:])
        architecture = match[0].decode() if match else "unknown"
    else:
        architecture, digit = "sm_", ctypes.c_int()
        for attribute in _CUDA_CAPABILITY_ATTRIBUTES:
            library.cuDeviceGetAttribute(ctypes.byref(digit), attribute, index)
            architecture += str(digit.value)
    return {"card": name.value.decode(), "architecture": architecture, "uuid": uuid.raw.hex()}
