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

WANTS_CARD = "wants the card"

_peers: list[Child] = []


class _WorkerHost(Host):
    """Takes second processes from the fork server, which costs no new import of torch."""

    def __init__(self, server: bytes, run: socket.socket | None = None, **fields: Any) -> None:
        super().__init__(**fields)
        self._server, self._run = server, run

    def take_card(self) -> None:
        if self._run:
            wire.send(self._run, (WANTS_CARD, None, True))
            wire.receive(self._run)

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
        host = _WorkerHost(server, channel, **fields)
        try:
            observation = getattr(importlib.import_module(module), function)(call, host)
            if not host.retired:
                _synchronize(host)
            wire.send(channel, ("observed", observation, _is_spent(host)), wire.FromWorker)
            del call, observation
        except Unsupported as reason:
            wire.send(channel, ("unsupported", str(reason), _is_spent(host) or bool(_damage(host))))
        except Exception as error:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}"
            damage = _damage(host)
            if damage:
                wire.send(channel, ("crash", f"{damage}; {message}", True))
            else:
                wire.send(channel, ("exception", message, _is_spent(host)))


def _cuda(host: Host) -> Any:
    """torch.cuda, if this process uses it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and host.backend != "cpu" and torch.cuda.is_initialized() else None


def _synchronize(host: Host) -> None:
    """Makes a kernel's late error that of the call which launched it."""
    if cuda := _cuda(host):
        cuda.synchronize(host.index)


def _is_spent(host: Host) -> bool:
    """If another stream has stayed current, the next call's inputs could race with their use."""
    cuda = _cuda(host)
    return host.retired or bool(cuda and cuda.current_stream(host.index) != cuda.default_stream(host.index))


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
