"""A worker that is a program of its own and not a fork, so that a debugger or a sanitizer can start it.

It connects to the process that started it, so a debugger may run it any number of times.
"""

import faulthandler
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from gpucts.host import Call, Host, Observation
from gpucts.worker import serving, wire
from gpucts.worker.forkserver import Child, Entry
from gpucts.worker.linux import die_with_parent

WORKER = "0"
"""The name of the first process. Those that it starts are 0.1, 0.2 and so on."""
_VARIABLE = "GPUCTS_FOREGROUND"
_POLL_SECONDS, _SECONDS_TO_END = 0.05, 3
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


@dataclass(frozen=True)
class Plan:
    """How to start the processes of one input."""

    command: list[str]
    wrapper: list[str]
    wrapped: str
    """The name of the one process that runs under the wrapper."""
    crash_file: str
    """Where the name of a second process is written if it crashes."""
    name: str = WORKER


class Program:
    """The starting side of one such process."""

    def __init__(self, plan: Plan, environment: Mapping[str, str]) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("")  # Linux picks a free name, and leaves no file behind
        self._listener.listen()
        told = json.dumps([self._listener.getsockname().hex(), asdict(plan)])
        wrapper = plan.wrapper if plan.name == plan.wrapped else []
        self.process = subprocess.Popen([*wrapper, *plan.command], env={**environment, _VARIABLE: told})
        self.pid = self.process.pid
        """After `accept`, the id of the interpreter, and not of its wrapper."""

    def accept(self) -> socket.socket | None:
        """Waits until the interpreter has started. Returns None once the process, or its wrapper, ends."""
        while self.process.poll() is None:
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                channel = self._listener.accept()[0]
                caller = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid, user, _ = struct.unpack("iII", caller)
                if user == os.geteuid():  # there is no file whose permissions could keep others out
                    self.pid = pid
                    return channel
                channel.close()
        return None

    def close(self) -> None:
        self._listener.close()
        self.process.terminate()  # unlike SIGKILL, this lets a debugger restore the terminal
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_END)
        self.process.kill()
        self.process.wait()


class _SecondProcess(Child):
    """Takes the place of a forked second process. In place of a fork server's address it gets the plan."""

    started: ClassVar[list[Child]] = []

    def __init__(
        self, server: bytes, entry: Entry, output: int, modules: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        plan = Plan(**json.loads(server))
        self._plan = replace(plan, name=f"{plan.name}.{len(self.started) + 1}")
        self._program = Program(self._plan, environment)
        self.started.append(self)
        channel = self._program.accept()
        if channel is None:
            raise RuntimeError(f"a second process {serving.ending(self.wait())} before it could start")
        self.channel, self.pid = channel, self._program.pid
        wire.send(channel, entry)

    def wait(self, seconds: float | None = None) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._program.process.wait(seconds)
        code = self._program.process.returncode
        if code is not None and -code in _CRASHES and not os.path.exists(self._plan.crash_file):
            Path(self._plan.crash_file).write_text(self._plan.name)
            print(f"gpucts: a second process {serving.ending(code)}", file=sys.stderr)
        return code

    def kill(self) -> None:
        if self._program.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._program.pid, signal.SIGKILL)
        self.wait()
        self._program.close()


def describe_start(call: Call, host: Host) -> Observation:
    """Runs in an ordinary worker. Returns the program and the variables with which its interpreter began."""
    variables = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    environment = dict(each.split("=", 1) for each in variables if "=" in each[1:])
    return {"executable": sys.executable, "environment": environment}


def _let_pdb_have_ctrl_c(event: str, _: object) -> None:
    if event == "pdb.Pdb":
        with suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGINT, signal.default_int_handler)


def main() -> None:
    address, plan = json.loads(os.environ.pop(_VARIABLE))
    faulthandler.enable()
    # Python's own handler would wait for native code to return, which a hung kernel never does.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.register(signal.SIGINT, chain=True)
    sys.addaudithook(_let_pdb_have_ctrl_c)
    if plan["name"] == WORKER:
        die_with_parent()
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(bytes.fromhex(address))
    entry: Any = wire.receive(channel)
    entry(channel, json.dumps(plan).encode(), _SecondProcess)
    for process in _SecondProcess.started:
        process.kill()
    if not plan["wrapper"]:  # a wrapper may need an orderly exit to write its findings
        os._exit(0)
