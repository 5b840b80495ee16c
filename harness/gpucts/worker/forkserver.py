"""A process that imports torch once, never touches a device, and forks the workers.

It kills a worker's process group when the client releases that worker, and kills all of them when its own
standard input closes. So no worker outlives a run, even if the run is killed.
"""

import faulthandler
import fcntl
import gc
import importlib
import os
import resource
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

from gpucts.worker import wire
from gpucts.worker.bytecode import compiling_ahead
from gpucts.worker.linux import die_with_parent

_KILL_SECONDS = 10

Entry = Callable[[socket.socket, bytes], object]
"""What a child runs, given its channel to the client and the server's address."""


class Child:
    """The client's side of one forked process."""

    def __init__(
        self,
        server: bytes,
        entry: Entry,
        output: int,
        modules: Sequence[str],
        environment: Mapping[str, str],
        seconds: float | None = None,
    ) -> None:
        self.channel, their_channel = socket.socketpair()
        self._status = socket.socket(socket.AF_UNIX)
        self._exit_code: int | None = None
        with their_channel:
            self._status.connect(server)
            self._status.settimeout(seconds)
            wire.send(self._status, (entry, modules, environment))
            socket.send_fds(self._status, [b"!"], [their_channel.fileno(), output])
        self.pid: int = wire.receive(self._status)

    def wait(self, seconds: float | None = None) -> int | None:
        """Returns the exit code, which is negative for a signal, or None if the process is still running."""
        if self._exit_code is None and self._status.fileno() >= 0:
            self._status.settimeout(seconds)
            with suppress(OSError, EOFError):
                self._exit_code = wire.receive(self._status)
                self._status.close()
        return self._exit_code

    def kill(self) -> None:
        with suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)
        self.wait(_KILL_SECONDS)
        self._status.close()
        self.channel.close()


class _Server:
    def __init__(self, listener_fd: int) -> None:
        self.listener = socket.socket(fileno=listener_fd)
        self.wakeup, self.waker = socket.socketpair()
        self.children: dict[int, socket.socket] = {}
        self.released: set[socket.socket] = set()

    def serve(self) -> None:
        run_pipe: Any = sys.stdin
        self.waker.setblocking(False)
        signal.set_wakeup_fd(self.waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            held = [status for status in self.children.values() if status not in self.released]
            ready, _, _ = select.select([run_pipe, self.listener, self.wakeup, *held], [], [])
            if run_pipe in ready:
                break
            for pid, status in self.children.items():
                if status in ready:
                    self.released.add(status)
                    _kill_group(pid)
            if self.wakeup in ready:
                self.wakeup.recv(4096)
                self.reap()
            if self.listener in ready:
                with suppress(EOFError, ConnectionError):  # the client died while asking
                    self.fork(self.listener.accept()[0])
        for pid in self.children:
            _kill_group(pid)
        for pid in self.children:
            os.waitpid(pid, 0)

    def reap(self) -> None:
        for pid in list(self.children):
            ended, code = os.waitpid(pid, os.WNOHANG)
            if ended:
                _kill_group(pid)
                with self.children.pop(pid) as status, suppress(OSError):
                    self.released.discard(status)
                    wire.send(status, os.waitstatus_to_exitcode(code))

    def fork(self, status: socket.socket) -> None:
        # The socket has no file whose permissions could keep other users out.
        _, user, _ = struct.unpack("iII", status.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            return
        entry, modules, environment = wire.receive(status)
        _, fds, _, _ = socket.recv_fds(status, 1, 2)
        if not fds:
            raise EOFError
        channel, output = fds
        _preload(modules)
        pid = os.fork()
        if pid == 0:
            status.close()
            self.become_child(entry, socket.socket(fileno=channel), output, environment)
        os.setpgid(pid, pid)
        os.close(channel)
        os.close(output)
        self.children[pid] = status
        with suppress(OSError):
            wire.send(status, pid)

    def become_child(
        self, entry: Entry, channel: socket.socket, output: int, environment: Mapping[str, str]
    ) -> NoReturn:
        try:
            address = self.listener.getsockname()
            die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in self.listener, self.wakeup, self.waker, *self.children.values():
                inherited.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)  # reading the run's pipe would hang
            os.environ.update(environment)
            entry(channel, address)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _preload(modules: Sequence[str]) -> None:
    missing = [module for module in modules if module not in sys.modules]
    if not missing:
        return
    # An import may hang in native code, so during it the kernel kills us if standard input closes.
    flags = fcntl.fcntl(0, fcntl.F_GETFL)
    fcntl.fcntl(0, fcntl.F_SETFL, flags | os.O_ASYNC)
    gc.disable()  # garbage collection would take a fifth of the import's time
    for module in missing if not select.select([0], [], [], 0)[0] else ():
        # If the import fails, the worker will hit the same error and report it.
        with suppress(Exception):
            importlib.import_module(module)
    fcntl.fcntl(0, fcntl.F_SETFL, flags)
    gc.enable()
    gc.freeze()  # or each worker's first collection walks, and so copies, all of torch's objects


def main(listener_fd: int, modules: Sequence[str], scratch: str | None) -> NoReturn:
    # Shrinking a crash would otherwise fill the disk with core dumps.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    sys.breakpointhook = lambda *_, **__: print("breakpoint() stops only in `gpucts replay --foreground`")
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    with compiling_ahead(scratch, len(os.sched_getaffinity(0))) if modules else nullcontext():
        _preload(modules)
    _Server(listener_fd).serve()
    os._exit(0)
