"""A worker's main loop, which runs calls until the channel closes."""

import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

from gpucts.host import Host, Peer, Unsupported
from gpucts.worker import wire
from gpucts.worker.forkserver import Child

WANTS_GPU = "wants the GPU to itself"

_peers: list[Child] = []


class _WorkerHost(Host):
    """Starts second processes through the fork server, so that they need not import torch again."""

    def __init__(
        self, server: bytes, start: type[Child], run: socket.socket | None = None, **fields: Any
    ) -> None:
        super().__init__(**fields)
        self._server, self._start, self._run = server, start, run

    def take_card(self) -> None:
        if self._run:
            wire.send(self._run, (WANTS_GPU, None, True))
            wire.receive(self._run)

    def spawn(self, function: Callable[..., object], *arguments: object) -> Peer:
        modules = [function.__module__]
        child = self._start(self._server, _serve_peer, sys.stdout.fileno(), modules, dict(os.environ))
        wire.send(child.channel, (function, asdict(self), arguments))
        _peers.append(child)

        def kill() -> None:
            if child in _peers:
                _peers.remove(child)
            child.kill()

        return Peer(Connection(child.channel.detach()), child.pid, child.wait, kill)


def _serve_peer(channel: socket.socket, server: bytes, start: type[Child] = Child) -> None:
    function, fields, arguments = wire.receive(channel)
    function(Connection(channel.detach()), _WorkerHost(server, start, **fields), *arguments)


def serve(channel: socket.socket, server: bytes, start: type[Child] = Child) -> None:
    """Answers each call with (how it ended, the observation or a message, whether to replace the worker)."""
    while True:
        try:
            (module, function), call, fields = wire.receive(channel)
        except EOFError:
            return
        host = _WorkerHost(server, start, channel, **fields)
        try:
            observation = getattr(importlib.import_module(module), function)(call, host)
            if not host.retired:
                _synchronize(host)
            wire.send(channel, ("observed", observation, _must_be_replaced(host)), wire.FromWorker)
            del call, observation
        except Unsupported as reason:
            wire.send(
                channel,
                ("unsupported", str(reason), _must_be_replaced(host) or bool(_crash_behind_error(host))),
            )
        except Exception as error:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}"
            crash = _crash_behind_error(host)
            if crash:
                wire.send(channel, ("crash", f"{crash}; {message}", True))
            else:
                wire.send(channel, ("exception", message, _must_be_replaced(host)))


def _cuda(host: Host) -> Any:
    """Returns torch.cuda if this process has initialised it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and host.backend != "cpu" and torch.cuda.is_initialized() else None


def _synchronize(host: Host) -> None:
    """Waits for the GPU, so that an asynchronous error is reported for the call that caused it."""
    if cuda := _cuda(host):
        cuda.synchronize(host.index)


def _must_be_replaced(host: Host) -> bool:
    """Also true if the call left a side stream current, since the next call could then race."""
    cuda = _cuda(host)
    return host.retired or bool(cuda and cuda.current_stream(host.index) != cuda.default_stream(host.index))


def _crash_behind_error(host: Host) -> str | None:
    """Describes the crash that caused an exception, or returns None if it was an ordinary error."""
    for peer in _peers:
        code = peer.wait(0.2)
        if code is not None and code < 0:
            return f"a second process {ending(code)}"
    try:
        _synchronize(host)
    except RuntimeError:
        return "the device context is dead"
    return None


def ending(exit_code: int | None) -> str:
    if exit_code is None:
        return "was lost"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
