"""The inside of a worker: run calls until the channel closes."""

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

_peers: list[Child] = []


class _WorkerHost(Host):
    """Takes second processes from the fork server, which costs no new import of torch."""

    def __init__(self, server: bytes, **fields: Any) -> None:
        super().__init__(**fields)
        self._server = server

    def spawn(self, function: Callable[..., object], *arguments: object) -> Peer:
        child = Child(self._server, _serve_peer, sys.stdout.fileno(), [function.__module__], dict(os.environ))
        wire.send(child.channel, (function, asdict(self), arguments))
        _peers.append(child)

        def kill() -> None:
            if child in _peers:
                _peers.remove(child)
            child.kill()

        return Peer(Connection(child.channel.detach()), child.pid, child.wait, kill)


def _serve_peer(channel: socket.socket, server: bytes) -> None:
    function, fields, arguments = wire.receive(channel)
    function(Connection(channel.detach()), _WorkerHost(server, **fields), *arguments)


def serve(channel: socket.socket, server: bytes) -> None:
    """Answers each call with (how it ended, the observation or a message, whether to retire)."""
    while True:
        try:
            (module, function), call, fields = wire.receive(channel)
        except EOFError:
            return
        host = _WorkerHost(server, **fields)
        try:
            observation = getattr(importlib.import_module(module), function)(call, host)
            if not host.retired:
                _synchronize(host)
            wire.send(channel, ("observed", observation, host.retired), wire.FromWorker)
            del call, observation
        except Unsupported as reason:
            wire.send(channel, ("unsupported", str(reason), True))
        except Exception as error:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}"
            damage = _damage(host)
            if damage:
                wire.send(channel, ("crash", f"{damage}; {message}", True))
            else:
                wire.send(channel, ("exception", message, host.retired))


def _synchronize(host: Host) -> None:
    """Makes a kernel's late error that of the call which launched it."""
    torch = sys.modules.get("torch")
    if torch and host.backend != "cpu" and torch.cuda.is_initialized():
        torch.cuda.synchronize(host.index)


def _damage(host: Host) -> str | None:
    """Tells a crash, which surfaced here as an exception, from a clean refusal."""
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
