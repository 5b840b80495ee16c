"""A ctypes binding for the runtime compilers NVRTC and hiprtc. It uses only the standard library."""

import ctypes
import ctypes.util
import importlib.util
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

PREFIX = {"cuda": "nvrtc", "rocm": "hiprtc"}
# torch reaches NVRTC through a stub, so loading the stub gives us the copy that torch uses.
_IN_TORCH = {"cuda": "lib/libcaffe2_nvrtc.so", "rocm": "lib/libhiprtc.so*"}


class CompileError(RuntimeError):
    """The compiler reported an error. The message holds its log."""


def find_compiler(backend: str, driver_library: str | None) -> str | None:
    """Returns the compiler's library. It looks beside the driver, then in torch, then on the system."""
    name, candidates = PREFIX[backend], []
    if driver_library:
        candidates += sorted(Path(driver_library).resolve().parent.glob(f"lib{name}.so*"))
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        candidates += Path(torch.origin).parent.glob(_IN_TORCH[backend])
    return str(candidates[0]) if candidates else ctypes.util.find_library(name)


class Compiler:
    """The compiler in the shared library at `library`. It needs no GPU."""

    def __init__(self, backend: str, library: str) -> None:
        self.backend, self.library = backend, library
        self._library = ctypes.CDLL(library)

    def version(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        return major.value, minor.value

    def compile(self, source: str, architecture: str | None, options: Sequence[str] = ()) -> bytes:
        """Returns an image for `Driver.load`, for an architecture such as sm_90 or gfx90a.

        If `architecture` is None, hiprtc compiles for the current GPU.
        """
        target, output = self._target(architecture) if architecture else ("", "Code")
        # NVRTC's disk cache would bypass the compiler, even if the options have changed.
        uncached = "--no-cache" if self.backend == "cuda" and self.version() >= (12, 9) else ""
        flags = [flag.encode() for flag in (target, uncached, "-std=c++17", *options) if flag]
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            self._call("CompileProgram", program, len(flags), (c_char_p * len(flags))(*flags))
            return self._fetch(program, output)
        except CompileError as error:
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{error} for {architecture or 'this GPU'}\n{log}") from None
        finally:
            self._call("DestroyProgram", byref(program))

    def _target(self, architecture: str) -> tuple[str, str]:
        """Returns the option that selects the architecture, and the name of the output to fetch."""
        if self.backend == "rocm":
            return f"--offload-arch={architecture}", "Code"
        self._call("GetNumSupportedArchs", byref(count := c_int()))
        self._call("GetSupportedArchs", supported := (c_int * count.value)())
        wanted = int(architecture.removeprefix("sm_"))
        older = [number for number in supported if number < wanted]
        if wanted in supported or not older:
            return f"--gpu-architecture={architecture}", "CUBIN"
        return f"--gpu-architecture=compute_{max(older)}", "PTX"  # the driver JIT-compiles it for the GPU

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        self._call(f"Get{what}Size", program, byref(size := c_size_t()))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self._call(f"Get{what}", program, buffer)
        return buffer.raw[: size.value]

    def _call(self, name: str, *arguments: Any) -> None:
        prefix = PREFIX[self.backend]
        if status := self._library[prefix + name](*arguments):
            describe = self._library[f"{prefix}GetErrorString"]
            describe.restype = c_char_p
            raise CompileError(f"{prefix}{name} returned {describe(status).decode()}")
