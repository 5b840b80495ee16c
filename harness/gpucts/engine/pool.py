"""Starts, reuses and replaces worker processes. A call returns an observation or raises WorkerFailure."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpucts.engine import clock, machine
from gpucts.engine.arrays import Arriving, ToWorker
from gpucts.engine.hangs import KnownHang
from gpucts.engine.servers import ForkServer, Launch, Output, ServerKey, start_server
from gpucts.host import Call, Host, Observation, Unsupported
from gpucts.registry import added_packages
from gpucts.util.text import printable
from gpucts.worker import serving, wire
from gpucts.worker.forkserver import Child
from gpucts.workers import Run, WorkerFailure, WorkerSpec, locate

IDLE_WORKERS = 3
_MOST_SUSPENSIONS = 5
"""How often one call is run again because the job was suspended during it."""


START_SECONDS = 180.0
"""A first import of torch from a network disk can take minutes."""

TakeCard = Callable[[], None]


def observation_in(kind: str, answer: Any, output: str) -> Observation:
    """Returns the observation in a worker's answer, or raises what the answer describes."""
    if kind == "unsupported":
        raise Unsupported(printable(answer))
    if kind != "observed":
        raise WorkerFailure(kind, printable(answer), output)
    observation: Observation = answer
    return observation


class _Worker:
    def __init__(self, server: bytes, module: str, environment: Mapping[str, str], seconds: float) -> None:
        self.output = Output()
        self.retired = self.answered = False
        self._oom_kills = machine.oom_kills()
        try:
            self.child = Child(server, serving.serve, self.output.fd, [module], environment, seconds)
        except BaseException:
            os.close(self.output.fd)
            raise

    def run(
        self,
        function: Run,
        call: Call,
        host: Host,
        seconds: float,
        take_card: TakeCard,
        known_hang: KnownHang | None,
    ) -> Observation:
        self.output.clear()
        self.retired = True
        kind, answer = self._exchange((locate(function), call, vars(host)), seconds, known_hang)
        while kind == serving.WANTS_GPU:
            take_card()
            kind, answer = self._exchange(None, seconds)
        return observation_in(kind, answer, "" if kind == "observed" else self.output.tail())

    def _exchange(
        self, message: object, seconds: float, known_hang: KnownHang | None = None
    ) -> tuple[str, Any]:
        self.child.channel.settimeout(seconds)
        self.answered = False
        try:
            wire.send(self.child.channel, message, ToWorker)
            if known_hang:
                self._await_answer(seconds, known_hang)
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

    def _await_answer(self, seconds: float, hang: KnownHang) -> None:
        """Waits until the answer begins, but gives up early on a worker that is stuck at the known hang."""
        began, answer = time.monotonic(), select.poll()
        answer.register(self.child.channel, select.POLLIN)
        while not answer.poll(1000 * hang.seconds):
            if (waited := time.monotonic() - began) >= seconds:
                raise TimeoutError
            # Looking twice tells a worker that is stuck from one that has only just reached that line.
            is_stuck = partial(self._is_stuck_at, hang)
            if is_stuck() and not answer.poll(1000 * hang.seconds / 5) and is_stuck() and not answer.poll(0):
                message = f"no answer within {waited:.1f} s\nit is stuck at the same line as an earlier hang"
                raise WorkerFailure("hang", message, self.output.stuck_at(self.child.pid))

    def _is_stuck_at(self, hang: KnownHang) -> bool:
        return hang.shows_in(self.output.stack_of(self.child.pid))

    def close(self) -> None:
        self.child.kill()
        os.close(self.output.fd)


class _WorkerKind(NamedTuple):
    owner: str | None
    """The subsystem that the worker serves, or None if it serves all."""
    environment: frozenset[tuple[str, str | None]]

    @classmethod
    def of(cls, owner: str, spec: WorkerSpec) -> "_WorkerKind":
        return cls(None if spec.common else owner, frozenset(spec.environment.items()))


class _IdleKey(NamedTuple):
    """A call can reuse the idle worker that has its key."""

    kind: _WorkerKind
    backend: str
    device_index: int
    with_torch: bool


class Workers:
    """This process's fork servers and idle workers."""

    def __init__(
        self,
        borrowed: Mapping[ServerKey, bytes] | None = None,
        python: str | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`borrowed` is the `addresses()` of another process on this machine, whose torch is imported."""
        self.python, self._scratch = python, scratch
        self.start_seconds = START_SECONDS
        self.idle_limit = IDLE_WORKERS
        self._borrowed = dict(borrowed or {})
        self._servers: dict[ServerKey, ForkServer] = {}
        self._idle: dict[_IdleKey, _Worker] = {}
        self._asked: tuple[float, float] | None = None
        """When the oldest unanswered call was sent, and its `WorkerSpec.patience`."""

    def unanswered(self) -> tuple[float, float]:
        """Returns how many seconds the oldest unanswered call has waited, and its `WorkerSpec.patience`."""
        since, patience = self._asked or (clock.awake(), 1)
        return clock.awake() - since, patience

    def warm_up(self, with_torch: bool) -> None:
        """Starts the slow import in the background."""
        if not self._borrowed:
            self._server(ServerKey(with_torch))

    def addresses(self) -> dict[ServerKey, bytes]:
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
        known_hang: KnownHang | None = None,
    ) -> Observation:
        """Runs a call. Each `owner` has its own workers, so one subsystem's state cannot affect another."""
        key = _IdleKey(_WorkerKind.of(owner, spec), host.backend, host.index, with_torch)
        attempt = partial(self._run_once, key, function, call, host, spec, seconds, take_card, known_hang)
        # Timeouts keep running while the job is suspended, so a try that was suspended proves nothing.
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

    def _run_once(
        self,
        key: _IdleKey,
        function: Run,
        call: Call,
        host: Host,
        spec: WorkerSpec,
        seconds: float,
        take_card: TakeCard,
        known_hang: KnownHang | None,
    ) -> Observation:
        def wait_for_gpu() -> None:
            self._asked = None  # waiting for the lock is not a hang
            take_card()
            self._asked = clock.awake(), spec.patience

        reusable = not (spec.fresh or spec.exclusive or spec.is_large)
        worker = self._take_idle(key) if reusable else None
        worker = worker or self._start(locate(function)[0], spec, key.with_torch)
        self._asked = self._asked or (clock.awake(), spec.patience)
        try:
            return worker.run(function, call, host, seconds * spec.patience, wait_for_gpu, known_hang)
        finally:
            if worker.answered:
                self._asked = None
            if reusable and not worker.retired:
                self._idle[key] = worker
            else:
                worker.close()

    def _take_idle(self, key: _IdleKey) -> _Worker | None:
        """Returns the idle worker with this key. If there is none, makes room for a new one."""
        if key in self._idle:
            return self._idle.pop(key)
        while len(self._idle) >= self.idle_limit:
            # The least recently used goes first, but a worker that all subsystems share goes last.
            self._idle.pop(min(self._idle, key=lambda key: key.kind.owner is None)).close()
        return None

    def retire(self, owner: str, spec: WorkerSpec) -> None:
        """Closes the idle workers that such a call would reuse, so that it gets a new one."""
        for key in [key for key in self._idle if key.kind == _WorkerKind.of(owner, spec)]:
            self._idle.pop(key).close()

    def retire_cheap(self) -> None:
        """Closes all idle workers except those that are slow to start."""
        for key in [key for key in self._idle if key.kind.owner is not None]:
            self._idle.pop(key).close()

    def shed(self) -> None:
        """Frees GPU memory by closing all idle workers, and keeps at most one from now on."""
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
        key = ServerKey(with_torch, frozenset(os.environ.keys() & spec.environment.keys()), given)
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

    def _server(self, key: ServerKey) -> ForkServer:
        if key in self._servers and self._servers[key].process.poll() is not None:
            self._servers.pop(key).close()
        if key not in self._servers:
            self._servers[key] = start_server(Launch(self.python, self._scratch, key, added_packages()))
        return self._servers[key]
