"""The outside of workers: a call either returns an observation or says how its process ended."""

import fcntl
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpucts.engine import clock, interpreter, machine
from gpucts.engine.arrays import Arriving, ToWorker
from gpucts.host import Call, Host, Observation, Unsupported
from gpucts.reports.plaintext import printable
from gpucts.worker import serving, wire
from gpucts.worker.forkserver import Child
from gpucts.worker.linux import memfd_create
from gpucts.workers import Run, WorkerFailure, WorkerSpec, locate

_OUTPUT_TAIL = 4000
IDLE_WORKERS = 3
# Many workers share the cores, and idle threads that spin would starve the others.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# These would turn torch's warnings into errors, or take its asserts out.
_NOT_INHERITED = {"PYTHONWARNINGS", "PYTHONOPTIMIZE", "PYTHONDEVMODE", "PYTHONINSPECT"}
_MOST_SUSPENSIONS = 5
"""How often one call is run again because the job was suspended during it."""


START_SECONDS = 180.0
"""A first import of torch from a network disk can take minutes."""

TakeCard = Callable[[], None]


class _Output:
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

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)


class _ServerKey(NamedTuple):
    with_torch: bool
    without: frozenset[str] = frozenset()
    """torch reads some variables on import, so the server must not see those that a call replaces."""
    given: tuple[tuple[str, str], ...] = ()


class _ForkServer:
    def __init__(self, python: str | None, scratch: Path | None, key: _ServerKey) -> None:
        self.output = _Output()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")  # Linux picks a free name, and leaves no file behind
        listener.listen(1024)
        self.address: bytes = listener.getsockname()
        inherited = {name: os.environ[name] for name in os.environ.keys() - key.without - _NOT_INHERITED}
        with listener:
            self.process = subprocess.Popen(
                interpreter.server_command(python, listener.fileno(), ["torch"] * key.with_torch, scratch),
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


class _Worker:
    def __init__(self, server: bytes, module: str, environment: Mapping[str, str], seconds: float) -> None:
        self.output = _Output()
        self.retired = self.answered = False
        self._oom_kills = machine.oom_kills()
        try:
            self.child = Child(server, serving.serve, self.output.fd, [module], environment, seconds)
        except BaseException:
            os.close(self.output.fd)
            raise

    def run(self, function: Run, call: Call, host: Host, seconds: float, take_card: TakeCard) -> Observation:
        self.output.clear()
        self.retired = True
        kind, answer = self._exchange((locate(function), call, vars(host)), seconds)
        while kind == serving.WANTS_CARD:
            take_card()
            kind, answer = self._exchange(None, seconds)
        if kind == "unsupported":
            raise Unsupported(printable(answer))
        if kind != "observed":
            raise WorkerFailure(kind, printable(answer), self.output.tail())
        observation: Observation = answer
        return observation

    def _exchange(self, message: object, seconds: float) -> tuple[str, Any]:
        self.child.channel.settimeout(seconds)
        self.answered = False
        try:
            wire.send(self.child.channel, message, ToWorker)
            kind, answer, self.retired = wire.receive(self.child.channel, Arriving)
        except TimeoutError:
            output = self.output.stuck_at(self.child.pid)
            raise WorkerFailure("hang", f"no answer within {seconds:g} s", output) from None
        except (OSError, EOFError):
            code = self.child.wait(10)
            if code == -signal.SIGKILL and machine.oom_kills() > self._oom_kills:
                message = "the host ran out of memory, and killed a worker. Give it more, or lower -n"
                raise WorkerFailure("killed", message, "") from None
            raise WorkerFailure("crash", f"the worker {serving.ending(code)}", self.output.tail()) from None
        self.answered = True
        return kind, answer

    def close(self) -> None:
        self.child.kill()
        os.close(self.output.fd)


def _kind(owner: str, spec: WorkerSpec) -> tuple[object, ...]:
    return None if spec.common else owner, frozenset(spec.environment.items())


class Workers:
    """This process's fork servers and idle workers."""

    def __init__(
        self,
        borrowed: Mapping[_ServerKey, bytes] | None = None,
        python: str | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`borrowed` is the `addresses()` of another process on this machine, whose torch is imported."""
        self.python, self._scratch = python, scratch
        self.start_seconds = START_SECONDS
        self.idle_limit = IDLE_WORKERS
        self._borrowed = dict(borrowed or {})
        self._servers: dict[_ServerKey, _ForkServer] = {}
        self._idle: dict[tuple[object, ...], _Worker] = {}
        self._asked: tuple[float, float] | None = None
        """Since when no worker has answered, and the patience of the call that was sent then."""

    def unanswered(self) -> tuple[float, float]:
        """For how many seconds no worker has answered a call, and that call's patience."""
        since, patience = self._asked or (clock.awake(), 1)
        return clock.awake() - since, patience

    def warm_up(self, with_torch: bool) -> None:
        """Starts the slow import in the background."""
        if not self._borrowed:
            self._server(_ServerKey(with_torch))

    def addresses(self) -> dict[_ServerKey, bytes]:
        return {key: server.address for key, server in self._servers.items()}

    def run(
        self,
        function: Run,
        call: Call,
        host: Host,
        spec: WorkerSpec,
        with_torch: bool,
        seconds: float,
        owner: str = "",
        take_card: TakeCard = lambda: None,
    ) -> Observation:
        """Each `owner` has its own workers, so that one subsystem's leftovers never meet another's calls."""
        key = (*_kind(owner, spec), host.backend, host.index, with_torch)
        once = spec.fresh or spec.exclusive or spec.is_large

        def wait_for_card() -> None:
            self._asked = None
            take_card()
            self._asked = clock.awake(), spec.patience

        def attempt() -> Observation:
            worker = None if once else self._idle.pop(key, None)
            if worker is None:
                while not once and len(self._idle) >= self.idle_limit:
                    self._idle.pop(min(self._idle, key=lambda key: key[0] is None)).close()
                worker = self._start(locate(function)[0], spec, with_torch)
            self._asked = self._asked or (clock.awake(), spec.patience)
            try:
                return worker.run(function, call, host, seconds * spec.patience, wait_for_card)
            finally:
                self._asked = None if worker.answered else self._asked
                if once or worker.retired:
                    worker.close()
                else:
                    self._idle[key] = worker

        # A suspension runs down every timeout, ours and those inside the call, so such a try says nothing.
        for _ in range(_MOST_SUSPENSIONS):
            before = clock.suspended()
            try:
                observation = attempt()
                if clock.suspended() == before:
                    return observation
            except WorkerFailure:
                if clock.suspended() == before:
                    raise
            self.retire(owner, spec)
        return attempt()

    def retire(self, owner: str, spec: WorkerSpec) -> None:
        """Those that would serve such a call. The others may have been dear to start."""
        for key in [key for key in self._idle if key[:2] == _kind(owner, spec)]:
            self._idle.pop(key).close()

    def retire_cheap(self) -> None:
        for key in [key for key in self._idle if key[0] is not None]:
            self._idle.pop(key).close()

    def shed(self) -> None:
        """Gives a crowded card our contexts back, and keeps as few as possible from now on."""
        self.idle_limit = 1
        self.retire_all()

    def retire_all(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    def close(self) -> None:
        self.retire_all()
        while self._servers:
            self._servers.popitem()[1].close()

    def _start(self, module: str, spec: WorkerSpec, with_torch: bool) -> _Worker:
        settings = {name: value for name, value in spec.environment.items() if value is not None}
        given = tuple(settings.items()) if spec.before_import else ()
        key = _ServerKey(with_torch, frozenset(os.environ.keys() & spec.environment.keys()), given)
        if key in self._borrowed:
            try:
                return _Worker(self._borrowed[key], module, settings, self.start_seconds)
            except (OSError, EOFError):
                del self._borrowed[key]
        server = self._server(key)
        try:
            return _Worker(server.address, module, settings, self.start_seconds)
        except TimeoutError as error:
            output = server.output.stuck_at(server.process.pid)
            self._servers.pop(key).close()
            raise WorkerFailure("hang", f"no answer within {self.start_seconds:g} s", output) from error
        except (OSError, EOFError) as error:
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(1)
            message = (
                f"the interpreter {serving.ending(server.process.returncode)} before a worker could start"
            )
            raise WorkerFailure("crash", message, server.output.tail()) from error

    def _server(self, key: _ServerKey) -> _ForkServer:
        if key in self._servers and self._servers[key].process.poll() is not None:
            self._servers.pop(key).close()
        if key not in self._servers:
            self._servers[key] = _ForkServer(self.python, self._scratch, key)
        return self._servers[key]
