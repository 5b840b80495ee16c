"""What the operating system reports about this machine, independently of torch."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from gpucts import __version__

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

# The first makes a GPU pose as another architecture, and classic IPC can depend on the second.
_ROCM_VARIABLES = ("HSA_OVERRIDE_GFX_VERSION", "HSA_ENABLE_IPC_MODE_LEGACY")
# Other variables that change what torch or a driver does. A fixed list, so that no report collects secrets.
_SWITCHES = (
    *(
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "PYTORCH_NO_HIP_MEMORY_CACHING",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC",
    ),
    *("PYTORCH_NVML_BASED_CUDA_CHECK", "TORCH_CUDA_SANITIZER", "TORCH_SHOW_CPP_STACKTRACES"),
    *("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS", "ATEN_CPU_CAPABILITY"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_FORCE_PTX_JIT"),
    *("HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL", "AMD_SERIALIZE_COPY", "GPU_MAX_HW_QUEUES"),
    *("HSA_ENABLE_SDMA", "HSA_XNACK"),
)
_DRIVER_NODE = {"cuda": "dev/nvidiactl", "rocm": "dev/kfd"}
# WSL2 has one node for any GPU, even a built-in one, so only the library tells its vendor.
_WSL_LIBRARY = {"cuda": "usr/lib/wsl/lib/libcuda.so*", "rocm": "opt/rocm/lib/libhsa-runtime64.so*"}
_DRIVER_MODULE = {"cuda": "nvidia", "rocm": "amdgpu"}
# PCI vendor and classes. AMD's plain VGA class is left out: it is also a laptop's built-in graphics.
_PCI = {"cuda": ("0x10de", ("0x03",)), "rocm": ("0x1002", ("0x0380", "0x1200"))}


def _line(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""


def has_driver(backend: str, root: Path = Path("/")) -> bool:
    return (root / _DRIVER_NODE[backend]).exists() or _through_wsl(backend, root)


def _through_wsl(backend: str, root: Path) -> bool:
    return (root / "dev/dxg").exists() and any(root.glob(_WSL_LIBRARY[backend]))


def is_integrated(architecture: str) -> bool:
    """Returns whether this architecture is the integrated GPU of an AMD processor."""
    return bool(re.match(r"gfx(90[29c]|103[3567]|1103|11[57]\d)\b", architecture))


def _amd_architectures(root: Path) -> list[str]:
    found = []
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(OSError):  # a container may not read the nodes of GPUs that it was not given
            for target in map(
                int, re.findall(r"^gfx_target_version ([1-9]\d*)", node.read_text(), re.MULTILINE)
            ):
                found.append(f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}")
    return found


def shown_backends(root: Path = Path("/")) -> list[str]:
    """Returns the kinds of GPU that the PCI bus or a loaded driver shows, other than integrated graphics."""
    bus = [(_line(slot / "vendor"), _line(slot / "class")) for slot in root.glob("sys/bus/pci/devices/*")]
    shown = {
        backend: any(vendor == maker and kind.startswith(classes) for vendor, kind in bus)
        for backend, (maker, classes) in _PCI.items()
    }
    shown["cuda"] |= has_driver("cuda", root)
    shown["rocm"] |= _through_wsl("rocm", root)
    if architectures := _amd_architectures(root):  # /dev/kfd is there for integrated graphics too
        shown["rocm"] = not all(map(is_integrated, architectures))
    return [backend for backend in shown if shown[backend]]


def runs_mps() -> bool:
    """Looks for the MPS control pipe, for drivers that are too old to report MPS themselves."""
    return os.path.exists(Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))


def oom_kills() -> int:
    return sum(map(int, re.findall(r"^oom_kill (\d+)", _line(Path("/proc/vmstat")), re.MULTILINE)))


def variables(names: tuple[str, ...]) -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)


def cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def environment() -> dict[str, str]:
    return {
        "gpucts": __version__,
        "numpy": version("numpy"),
        "hypothesis": version("hypothesis"),
        "kernel": platform.release(),
        "allocator_settings": variables(ALLOCATOR_VARIABLES) or "default",
        **({"variables": switches} if (switches := variables(_SWITCHES)) else {}),
    }


def driver_environment(backend: str, library: str) -> dict[str, str]:
    found = {
        "driver": _line(Path("/sys/module", _DRIVER_MODULE[backend], "version")) or "unknown",
        "visible_devices": variables(VISIBILITY_VARIABLES) or "all",
    }
    if backend == "rocm" and (settings := variables(_ROCM_VARIABLES)):
        found["rocm_settings"] = settings
    if backend == "rocm" and (installed := _line(Path(library).resolve().parent.parent / ".info/version")):
        found["rocm"] = installed  # may be newer than the release that torch was built for
    return found
