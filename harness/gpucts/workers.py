"""The outside of workers: a call either returns an observation or says how its process ended."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucts import serving, wire
from gpucts.forkserver import Child
from gpucts.host import Call, Host, Observation, Unsupported

Run = Callable[[Call, Host], Observation] | str
"""A module-level function, or "module:function" to keep that module's import of torch out of this process."""

_OUTPUT_TAIL = 4000
_IDLE_WORKERS = 3
_TORCH_MODULES = ("numpy", "torch")
# Many workers share the cores, and idle threads that spin would starve the others.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class WorkerSpec:
    """The process that a call needs."""

    environment: Mapping[str, str | None] = field(default_factory=dict)
    """Variables to set or, with None, to remove. The rest is inherited."""
    fresh: bool = False
    """A new process for this call alone."""
    exclusive: bool = False
    """No other call of ours runs on the card meanwhile, and the process ends with the call."""
    patience: float = 1
    """A multiple of --call-timeout, for a call that is long by design."""


def locate(run: Run) -> tuple[str, str]:
    module, _, name = run.partition(":") if isinstance(run, str) else (run.__module__, "", run.__name__)
    return module, name


def _package(run: Run) -> str:
    """Each package keeps its own workers, so that one subsystem's leftovers never meet another's calls."""
    return locate(run)[0].rpartition(".")[0]


class WorkerFailure(Exception):
    """A call gave no observation: `kind` is "exception", "crash" or "hang"."""

    def __init__(self, kind: str, message: str, output: str) -> None:
        super().__init__(message)
        self.kind, self.output = kind, output


class _Output:
    """A file in memory that collects what processes print."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("gpucts-output")
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)

    def tail(self) -> str:
        start = max(0, os.fstat(self.fd).st_size - _OUTPUT_TAIL)
        return os.pread(self.fd, _OUTPUT_TAIL, start).decode(errors="replace").strip()

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)


class _ServerKey(NamedTuple):
    with_torch: bool
    without: frozenset[str] = frozenset()
    """torch reads some variables on import, so the server must not see those that a call replaces."""


class _ForkServer:
    def __init__(self, with_torch: bool, without: frozenset[str]) -> None:
        self.output = _Output()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")  # Linux picks a free name, and leaves no file behind
        listener.listen(1024)
        self.address: bytes = listener.getsockname()
        modules = _TORCH_MODULES if with_torch else ()
        program = (
            "import sys; sys.path[:] = sys.argv[1:]; from gpucts.forkserver import main; "
            f"main({listener.fileno()}, {modules})"
        )
        inherited = {name: value for name, value in os.environ.items() if name not in without}
        with listener:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", program, *sys.path],
                stdin=subprocess.PIPE,
                stdout=self.output.fd,
                stderr=self.output.fd,
                pass_fds=[listener.fileno()],
                env=_QUIET_THREADS | inherited,
                start_new_session=True,
            )

    def close(self) -> None:
        try:
            self.process.communicate(timeout=3)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        os.close(self.output.fd)


class _Worker:
    def __init__(self, server: bytes, module: str, environment: Mapping[str, str]) -> None:
        self.output = _Output()
        self.retired = False
        try:
            self.child = Child(server, serving.serve, self.output.fd, [module], environment)
        except BaseException:
            os.close(self.output.fd)
            raise

    def run(self, function: Run, call: Call, host: Host, seconds: float) -> Observation:
        self.output.clear()
        self.child.channel.settimeout(seconds)
        self.retired = True
        try:
            wire.send(self.child.channel, (locate(function), call, vars(host)), wire.ToWorker)
            kind, answer, self.retired = wire.receive(self.child.channel)
        except TimeoutError:
            with suppress(ProcessLookupError):
                os.kill(self.child.pid, signal.SIGUSR1)  # makes it print where it is stuck
            time.sleep(0.05)
            raise WorkerFailure("hang", f"no answer within {seconds:g} s", self.output.tail()) from None
        except (OSError, EOFError):
            ending = serving.ending(self.child.wait(10))
            raise WorkerFailure("crash", f"the worker {ending}", self.output.tail()) from None
        if kind == "unsupported":
            raise Unsupported(answer)
        if kind != "observed":
            raise WorkerFailure(kind, answer, self.output.tail())
        observation: Observation = answer
        return observation

    def close(self) -> None:
        self.child.kill()
        os.close(self.output.fd)


class Workers:
    """This process's fork servers and idle workers."""

    def __init__(self, borrowed: Mapping[_ServerKey, bytes] | None = None) -> None:
        """`borrowed` is the `addresses()` of another process on this machine, whose torch is imported."""
        self._borrowed = dict(borrowed or {})
        self._servers: dict[_ServerKey, _ForkServer] = {}
        self._idle: dict[tuple[object, ...], _Worker] = {}

    def warm_up(self, with_torch: bool) -> None:
        """Starts the slow import in the background."""
        if not self._borrowed:
            self._server(_ServerKey(with_torch))

    def addresses(self) -> dict[_ServerKey, bytes]:
        return {key: server.address for key, server in self._servers.items()}

    def run(
        self, function: Run, call: Call, host: Host, spec: WorkerSpec, with_torch: bool, seconds: float
    ) -> Observation:
        module, _ = locate(function)
        key = (_package(function), host.backend, host.index, with_torch, *sorted(spec.environment.items()))
        once = spec.fresh or spec.exclusive
        worker = None if once else self._idle.pop(key, None)
        if worker is None:
            worker = self._start(module, spec.environment, with_torch)
        try:
            return worker.run(function, call, host, seconds * spec.patience)
        finally:
            if once or worker.retired:
                worker.close()
            else:
                self._idle[key] = worker
                if len(self._idle) > _IDLE_WORKERS:
                    self._idle.pop(next(iter(self._idle))).close()

    def retire(self, function: Run) -> None:
        """Drops the idle workers that `function` may have run in."""
        for key in [key for key in self._idle if key[0] == _package(function)]:
            self._idle.pop(key).close()

    def retire_all(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    def close(self) -> None:
        self.retire_all()
        while self._servers:
            self._servers.popitem()[1].close()

    def _start(self, module: str, environment: Mapping[str, str | None], with_torch: bool) -> _Worker:
        key = _ServerKey(with_torch, frozenset(os.environ.keys() & environment.keys()))
        settings = {name: value for name, value in environment.items() if value is not None}
        if key in self._borrowed:
            try:
                return _Worker(self._borrowed[key], module, settings)
            except (OSError, EOFError):
                del self._borrowed[key]
        server = self._server(key)
        try:
            return _Worker(server.address, module, settings)
        except (OSError, EOFError) as error:
            raise WorkerFailure("crash", "no worker could be started", server.output.tail()) from error

    def _server(self, key: _ServerKey) -> _ForkServer:
        if key in self._servers and self._servers[key].process.poll() is not None:
            self._servers.pop(key).close()
        if key not in self._servers:
            self._servers[key] = _ForkServer(*key)
        return self._servers[key]
