"""Compiles and runs the kernels. Numbers travel as lists, so no torch is needed."""

from array import array
from ctypes import c_int, c_uint64
from functools import cache

from gpucts.host import Call, Host, Observation, Unsupported
from gpucts_cases.driver import COMPUTE_CAPABILITY, Driver
from gpucts_cases.kits.worker.rtc import PREFIX, Compiler, find_compiler
from gpucts_cases.toolchain.worker.kernels import dtypes_of, source_of

_THREADS = 128
_UNWRITTEN = -12345.0
"""The result is filled with this first, so that an element which the kernel skips shows."""
_AMD_MACHINES = {0x3F: "gfx90a", 0x4C: "gfx942"}
_ELF_FLAGS = 48


def _compiler(backend: str, driver_library: str | None) -> Compiler:
    library = find_compiler(backend, driver_library)
    if library is None:
        raise Unsupported(f"no lib{PREFIX[backend]} beside the driver, in torch or on the loader's path")
    return Compiler(backend, library)


def identify(call: Call, host: Host) -> Observation:
    compiler = _compiler(call["backend"], host.library)
    return {
        "compiler": "{} {}.{}".format(PREFIX[compiler.backend], *compiler.version()),
        "library": compiler.library,
    }


def compile_for_amd(call: Call, host: Host) -> Observation:
    """Compiles a kernel, and returns the architecture and the entry points found in the code object."""
    image = _compiler("rocm", host.library).compile(source_of(call["kernel"]), call["architecture"])
    return {
        "architecture": _AMD_MACHINES.get(image[_ELF_FLAGS]) if image.startswith(b"\x7fELF") else None,
        "dtypes": [dtype for dtype in dtypes_of(call["kernel"]) if f"evaluate_{dtype}.kd".encode() in image],
    }


@cache
def _loaded(backend: str, library: str | None, index: int, kernel: str) -> tuple[Driver, int]:
    driver = Driver(backend, str(library), index)
    # As in torch, hiprtc compiles for the current GPU, whose features are part of the target.
    architecture = "sm_{}{}".format(*map(driver.attribute, COMPUTE_CAPABILITY)) if backend == "cuda" else None
    return driver, driver.load(_compiler(backend, library).compile(source_of(kernel), architecture))


def evaluate(call: Call, host: Host) -> Observation:
    if host.backend == "cpu":
        raise Unsupported("these kernels need a GPU")
    driver, module = _loaded(host.backend, host.library, host.index, call["kernel"])
    driver.make_current()
    count, code = len(call["x"]), {"float32": "f", "float64": "d"}[call["dtype"]]
    content = array(code, [*call["x"], *call.get("y", [0] * count), *[_UNWRITTEN] * count])
    size = count * content.itemsize
    start = driver.malloc(3 * size)
    driver.write(start, content.tobytes())
    arguments = [*(c_uint64(start + column * size) for column in range(3)), c_int(count)]
    function = driver.function(module, f"evaluate_{call['dtype']}")
    driver.launch(function, -(-count // _THREADS), _THREADS, arguments)
    driver.synchronize()
    result = array(code, driver.read(start + 2 * size, size))
    driver.free(start)
    return {"result": result.tolist(), "backend": host.backend}
