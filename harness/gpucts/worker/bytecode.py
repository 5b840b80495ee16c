"""Speeds up the import of a torch that was installed without bytecode, as uv installs it.

Most of such an import is spent compiling, so idle cores compile torch's modules in parallel. The bytecode
goes to the run's temporary folder. Nothing is written into the user's installation.
"""

import compileall
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import util
from pathlib import Path
from typing import NoReturn

from gpucts.worker.linux import die_with_parent

_PACKAGES = ("torch", "sympy")  # Dynamo imports sympy
_MIN_CORES, _MAX_COMPILERS = 4, 15
_MIN_FREE_BYTES = 2**30


@contextmanager
def compiling_ahead(scratch: str | None, cores: int) -> Iterator[None]:
    """Compiles in the background until the block ends. Later imports use whatever was finished by then."""
    compilers: list[int] = []
    packages = _packages_without_bytecode() if cores >= _MIN_CORES else []
    if packages and scratch and shutil.disk_usage(scratch).free >= _MIN_FREE_BYTES:
        # The prefix hides the bytecode that other packages already have. With writing on, each of their
        # modules is compiled once in a run, and not once in every worker.
        sys.pycache_prefix, sys.dont_write_bytecode = f"{scratch}/bytecode", False
        with suppress(OSError):  # another fork server has started compiling, or the process limit is reached
            os.mkdir(sys.pycache_prefix)
            count = min(cores - 1, _MAX_COMPILERS)
            for number in range(count):
                pid = os.fork()
                if pid == 0:
                    _compile_and_exit(packages, slice(number, None, count))
                compilers.append(pid)
    yield
    for pid in compilers:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _packages_without_bytecode() -> list[Path]:
    """Looks only at torch: for sympy alone it would not pay to hide torch's own bytecode."""
    torch = util.find_spec("torch")
    if not torch or not torch.cached or os.path.exists(torch.cached):
        return []
    specs = filter(None, map(util.find_spec, _PACKAGES))
    return [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]


def _compile_and_exit(packages: list[Path], share: slice) -> NoReturn:
    try:
        die_with_parent()
        os.nice(19)
        for package in packages:
            sources = [path for path in package.rglob("*.py") if "tests" not in path.parent.name]
            for source in sources[share]:
                compileall.compile_file(source, quiet=2)
    finally:
        os._exit(0)
