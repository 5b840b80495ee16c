"""What the operating system says of this machine, whatever torch makes of it."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

from gpucts import __version__

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_DRIVER_NODE = {"cuda": "dev/nvidiactl", "rocm": "dev/kfd"}
_DRIVER_MODULE = {"cuda": "nvidia", "rocm": "amdgpu"}
# PCI vendor and classes. AMD's plain VGA class is left out: it is also a laptop's built-in graphics.
_PCI = {"cuda": ("0x10de", ("0x03",)), "rocm": ("0x1002", ("0x0380", "0x1200"))}


def _line(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""


def has_driver(backend: str, root: Path = Path("/")) -> bool:
    return (root / _DRIVER_NODE[backend]).exists()


def shown_backends(root: Path = Path("/")) -> list[str]:
    """The kinds of GPU that the bus or a loaded driver shows."""
    bus = [(_line(slot / "vendor"), _line(slot / "class")) for slot in root.glob("sys/bus/pci/devices/*")]
    return [
        backend
        for backend, (maker, classes) in _PCI.items()
        if has_driver(backend, root)
        or any(vendor == maker and kind.startswith(classes) for vendor, kind in bus)
    ]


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
        "python": platform.python_version(),
        "numpy": version("numpy"),
        "hypothesis": version("hypothesis"),
        "kernel": platform.release(),
        "allocator_settings": variables(ALLOCATOR_VARIABLES) or "default",
    }


def driver_environment(backend: str, library: str) -> dict[str, str]:
    found = {
        "driver": _line(Path("/sys/module", _DRIVER_MODULE[backend], "version")) or "unknown",
        "visible_devices": variables(VISIBILITY_VARIABLES) or "all",
    }
    if backend == "rocm" and (installed := _line(Path(library).resolve().parent.parent / ".info/version")):
        found["rocm"] = installed  # may be newer than the release that torch was built for
    return found
