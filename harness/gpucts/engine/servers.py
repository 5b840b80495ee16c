"""Starts fork servers. It is quick to import, so that torch's import can begin before the rest of ours."""

import fcntl
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpucts.engine import interpreter
from gpucts.engine.scratch import scratch_folder
from gpucts.errors import BadInput
from gpucts.util.text import printable
from gpucts.worker.linux import memfd_create

_OUTPUT_TAIL = 4000
# Many workers share the cores, and idle threads that spin would starve the others.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# These would turn torch's warnings into errors, or take its asserts out.
_NOT_INHERITED = {"PYTHONWARNINGS", "PYTHONOPTIMIZE", "PYTHONDEVMODE", "PYTHONINSPECT"}


class Output:
    """A file in memory that collects what processes print."""

    def __init__(self) -> None:
        self.fd = memfd_create("gpucts-output")
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)

    def tail(self) -> str:
        start = max(0, os.fstat(self.fd).st_size - _OUTPUT_TAIL)
        return printable(os.pread(self.fd, _OUTPUT_TAIL, start).decode(errors="replace").strip())

    def stuck_at(self, pid: int) -> str:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)  # makes it print its stack
        time.sleep(0.05)
        return self.tail()

    def stack_of(self, pid: int) -> str:
        """Returns the process's stack, and leaves no trace of that in the output."""
        size = os.fstat(self.fd).st_size
        self.stuck_at(pid)
        stack = os.pread(self.fd, os.fstat(self.fd).st_size, size).decode(errors="replace")
        if "most recent call first" in stack and "Fatal Python error" not in stack:
            os.ftruncate(self.fd, size)
        return printable(stack)

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)


class ServerKey(NamedTuple):
    with_torch: bool
    without: frozenset[str] = frozenset()
    """The variables to hide from the server: a call replaces them, and torch may read them on import."""
    given: tuple[tuple[str, str], ...] = ()
    """The variables to set before torch is imported."""


class Launch(NamedTuple):
    """All that goes into a fork server."""

    python: str | None
    scratch: Path | None
    key: ServerKey
    added_packages: dict[str, str]


class ForkServer:
    def __init__(self, launch: Launch) -> None:
        self.launch = python, scratch, key, packages = launch
        self.output = Output()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")  # Linux picks a free name, and leaves no file behind
        listener.listen(1024)
        self.address: bytes = listener.getsockname()
        inherited = {name: os.environ[name] for name in os.environ.keys() - key.without - _NOT_INHERITED}
        preloaded = ["torch"] if key.with_torch else []
        with listener:
            self.process = subprocess.Popen(
                interpreter.server_command(python, listener.fileno(), preloaded, scratch, packages),
                stdin=subprocess.PIPE,
                stdout=self.output.fd,
                stderr=self.output.fd,
                pass_fds=[listener.fileno()],
                env=_QUIET_THREADS | inherited | dict(key.given),
                start_new_session=True,
            )

    def close(self) -> None:
        try:
            self.process.communicate(timeout=3)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        os.close(self.output.fd)


_started_early: list[ForkServer] = []


@contextmanager
def starting_early(python: str | None) -> Iterator[None]:
    """Starts the server that a command will most likely ask for. The command reports any error itself."""
    with ExitStack() as cleanup:
        with suppress(BadInput, OSError):
            python, scratch = python and interpreter.locate(python), cleanup.enter_context(scratch_folder())
            launch = Launch(python, scratch, ServerKey(with_torch=True), {})
            _started_early.append(ForkServer(launch))
            cleanup.callback(_close_unused)
        yield


def start_server(launch: Launch) -> ForkServer:
    if _started_early and _started_early[0].launch == launch:
        return _started_early.pop()
    _close_unused()
    return ForkServer(launch)


def _close_unused() -> None:
    while _started_early:
        _started_early.pop().close()
