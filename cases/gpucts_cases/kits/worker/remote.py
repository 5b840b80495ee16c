"""An object that lives in another process."""

import ctypes
import functools
import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from types import ModuleType
from typing import Any

from gpucts.host import Host

_EXIT = "exit"


class Fd(int):
    """As a positional argument or a result, it arrives as the other process's own copy of the descriptor."""


class Died(RuntimeError):
    """The other process ended before it answered."""


class Remote:
    """Starts `make(*arguments, host)` in a new process, without waiting for it.

    Any other method is that object's: it runs there, and returns or raises here.
    """

    def __init__(self, host: Host, make: Callable[..., object], *arguments: object) -> None:
        self._peer = host.spawn(_serve_object, make, arguments)
        self.pid = self._peer.pid

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._ask, method)

    def _ask(self, method: str, /, *arguments: object, **named: object) -> Any:
        try:
            _send_values(self._peer.connection, method, named, *arguments)
            error, result = _receive_values(self._peer.connection)
        except (EOFError, OSError) as cause:
            raise Died(f"a second process died in {method}") from cause
        if error:
            raise error
        return result

    def exit(self) -> object:
        """Ends the process as a script ends, with the object among its globals. Returns the exit status."""
        with suppress(Died):
            self._ask(_EXIT)
        return self._peer.join()

    def kill(self) -> None:
        """Returns once the process is gone. It gets no chance to tidy up."""
        self._peer.kill()
        self._peer.join()
        self._peer.connection.close()


def _serve_object(connection: Connection, host: Host, make: Callable[..., object], arguments: Any) -> None:
    multiprocessing.current_process().daemon = False  # or, in a script, it could start none of its own
    made = failure = None
    try:
        made = make(*arguments, host)
    except Exception as error:
        failure = error
    while True:
        try:
            method, named, *given = _receive_values(connection)
        except EOFError:
            return
        if method == _EXIT:  # this frame is never left, so it must not hold the object
            sys.modules["program"] = ModuleType("program")
            vars(sys.modules["program"])["made"], made = made, None
            ctypes.pythonapi.Py_Exit(0)
        try:
            answer = failure, None if failure else getattr(made, method)(*given, **named)
        except Exception as error:
            answer = error, None
        _send_values(connection, *answer)


def _send_values(connection: Connection, *values: object) -> None:
    connection.send(values)
    for value in values:
        if isinstance(value, Fd):
            send_handle(connection, value, 0)


def _receive_values(connection: Connection) -> list[Any]:
    return [Fd(recv_handle(connection)) if isinstance(value, Fd) else value for value in connection.recv()]
