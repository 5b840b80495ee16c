"""The worker and, once a step needs it, a second process, between which fds can travel."""

import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from gpucts.host import Call, Host, Peer, Unsupported
from gpucts_cases.vmm.process import Process


def _serve_second(connection: Connection, host: Host, *settings: Any) -> None:
    process = Process(host, *settings)
    while True:
        try:
            request, arguments = connection.recv()
        except EOFError:
            return
        if request == "give":
            send_handle(connection, process.fds[arguments[0]], 0)
        elif request == "accept":
            process.fds[arguments[0]] = recv_handle(connection)
        elif request == "exit":
            os._exit(0)
        else:
            connection.send(getattr(process, request)(*arguments))


class Pair:
    def __init__(self, call: Call, host: Host) -> None:
        self._host = host
        self._settings = call["least_chunk"], any(step.get("card") for step in call["steps"]), "reuse" in call
        _require_support(call, host)
        self.first = Process(host, *self._settings)
        self.second: Peer | None = None

    @property
    def living(self) -> range:
        return range(2 if self.second else 1)

    def ask(self, process: int, method: str, *arguments: object) -> Any:
        """Calls a method of Process. If the second one dies, that raises EOFError or OSError."""
        if process == 0:
            return getattr(self.first, method)(*arguments)
        return self._request(method, *arguments).recv()

    def _request(self, request: str, *arguments: object) -> Connection:
        self.second = self.second or self._host.spawn(_serve_second, *self._settings)
        self.second.connection.send((request, arguments))
        return self.second.connection

    def take(self, step: dict[str, Any]) -> dict[str, Any]:
        if step["op"] == "send" and step["process"] == 0:
            send_handle(self._request("accept", step["copy"]), self.first.fds[step["fd"]], 0)
        elif step["op"] == "send":
            self.first.fds[step["copy"]] = recv_handle(self._request("give", step["fd"]))
        elif step["op"] == "exit":
            self._request("exit")
            assert self.second
            self.second.join()
            self.end_second()
        else:
            outcome: dict[str, Any] = self.ask(step["process"], "take", step)
            if outcome.get("card_full"):
                raise Unsupported(f"the card has too little free memory: {outcome['refused']}")
            return outcome
        return {"refused": None, "result": None}

    def state(self) -> dict[str, Any]:
        return {
            name: chunks for process in self.living for name, chunks in self.ask(process, "state").items()
        }

    def tidy(self) -> str | None:
        return next(filter(None, (self.ask(process, "tidy") for process in self.living)), None)

    def end_second(self) -> None:
        if self.second:
            self.second.kill()
            self.second.connection.close()
            self.second = None


def _require_support(call: Call, host: Host) -> None:
    """For a call that is replayed elsewhere; cases ask the survey first."""
    steps = [*call["steps"], call.get("last", {})]
    if any(step.get("by") == "kernel" for step in steps) and "kernel_target" not in host.findings:
        raise Unsupported("this call needs kernels, which cannot run here")
    if any(step.get("card") for step in steps) and "peer_card" not in host.findings:
        raise Unsupported("this call needs a second card with peer access")
