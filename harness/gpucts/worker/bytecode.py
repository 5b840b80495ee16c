"""Most of the import of a torch without bytecode, as uv installs it, is compiling. Idle cores do that ahead.

The result goes to the run's temporary folder, so the installation is left as it is.
"""

import os
import py_compile
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import machinery, util
from pathlib import Path

from gpucts.worker.linux import die_with_parent

_PACKAGES = ("torch", "sympy")  # Dynamo imports the second
_LEAST_CORES, _MOST_HELPERS = 4, 15
_LEAST_FREE_BYTES = 2**30


@contextmanager
def compiling_ahead(scratch: str | None, cores: int) -> Iterator[None]:
    """The helpers end with the block, and what they have compiled by then serves later imports too."""
    helpers: list[int] = []
    packages = _without_bytecode() if cores >= _LEAST_CORES else []
    if packages and scratch and shutil.disk_usage(scratch).free >= _LEAST_FREE_BYTES:
        _read_from(folder := f"{scratch}/bytecode", packages)
        with suppress(OSError):  # another server has begun it, or no more processes are allowed
            os.mkdir(folder)
            for number in range(count := min(cores - 1, _MOST_HELPERS)):
                helpers.append(os.fork() or _compile(folder, packages, slice(number, None, count)))
    yield
    for pid in helpers:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _without_bytecode() -> list[Path]:
    specs = filter(None, map(util.find_spec, _PACKAGES))
    lacking = [spec for spec in specs if spec.cached and not os.path.exists(spec.cached)]
    return [Path(folder) for spec in lacking for folder in spec.submodule_search_locations or ()]


def _compile(folder: str, packages: list[Path], share: slice) -> int:
    try:
        die_with_parent()
        os.nice(19)
        for package in packages:
            sources = [str(path) for path in package.rglob("*.py") if "tests" not in path.parent.name]
            for source in sources[share]:
                py_compile.compile(source, folder + util.cache_from_source(source), quiet=2)
    finally:
        os._exit(0)


def _read_from(folder: str, packages: list[Path]) -> None:
    """`sys.pycache_prefix` would also hide the bytecode that other packages have."""

    class Loader(machinery.SourceFileLoader):
        def get_data(self, path: str) -> bytes:
            return super().get_data(folder + path if path.endswith(".pyc") else path)

    def finder(path: str) -> machinery.FileFinder:
        if not any(map(Path(path).is_relative_to, packages)):
            raise ImportError
        return machinery.FileFinder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (Loader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(-1, finder)
