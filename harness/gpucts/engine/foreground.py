"""Runs a call in a worker that has the terminal and no timeout, and optionally under a debugger."""

import copy
import os
import re
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpucts.engine import interpreter
from gpucts.engine.arrays import Arriving, ToWorker
from gpucts.engine.hangs import KnownHang
from gpucts.engine.pool import TakeCard, Workers, observation_in
from gpucts.engine.scratch import scratch_folder
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.host import Call, Host, Observation, Unsupported
from gpucts.registry import added_packages
from gpucts.worker import foreground, serving, wire
from gpucts.worker.foreground import WORKER, Plan, Program
from gpucts.workers import Run, WorkerSpec, locate

_ASSIGNMENT = re.compile(r"\w+=")
_Answer = tuple[str, Any]
"""How a call ended, and its observation or message."""


def parse_wrapper(text: str) -> list[str]:
    """Splits the value of --wrap as a shell would, and checks that its program exists."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"--wrap {text}: {str(error).lower()}") from error
    if not words:
        raise BadInput("--wrap needs a command, as in --wrap 'gdb --args'")
    words[0] = os.path.expanduser(words[0])
    if _ASSIGNMENT.match(words[0]):
        words.insert(0, "env")
    if not shutil.which(tool := _tool_in(words)):
        raise BadInput(f"--wrap {text}: there is no program {tool}")
    if tool.endswith("gdb") and not {"--args", "-args"} & {*words}:
        words.append("--args")  # or gdb would take the interpreter's arguments for its own
    return words


def _tool_in(wrapper: Sequence[str]) -> str:
    """Returns the wrapper's program. That of `env NAME=VALUE valgrind` is valgrind."""
    tool = next((word for word in wrapper if word != "env" and not _ASSIGNMENT.match(word)), "-")
    return wrapper[0] if tool.startswith("-") else tool


class Foreground(Workers):
    """Starts a new interpreter for each call."""

    def __init__(self, background: Workers, wrapper: Sequence[str]) -> None:
        super().__init__(python=background.python)
        self._background, self._wrapper = background, [*wrapper]
        self._name = Path(_tool_in(wrapper)).name if wrapper else ""
        # A debugger's exit status is that of its own last command, and it uses Ctrl-C itself.
        self._is_debugger = any(Path(word).name.endswith(("gdb", "lldb")) for word in wrapper)
        self.complaint = ""
        """Set if the last call gave its result, but the wrapper then failed, as a sanitizer may."""

    def for_inputs_of(self, tester: Tester) -> Tester:
        """Returns a tester whose inputs run here. Probes and known defects' reproducers still do not."""
        _ = tester.support  # probes the features now, so that the copy has the result
        in_front = copy.copy(tester)
        in_front.workers = self
        return in_front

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
        start = self._background.run(
            foreground.describe_start, {}, host, WorkerSpec(fresh=True), with_torch, self.start_seconds
        )
        variables = {**start["environment"], **spec.environment}
        environment = {name: value for name, value in variables.items() if value is not None}
        request = locate(function), call, vars(host)
        with scratch_folder() as scratch:
            command = interpreter.server_command(self.python, None, [], scratch, added_packages())
            if self._wrapper:  # --python may be a shell script, which a debugger cannot load
                command[0] = start["executable"]
            crash_file = scratch / "crashed"
            plan = Plan(command, self._wrapper, WORKER, str(crash_file))
            answer = self._run_plan(plan, environment, request, take_card)
            if self._is_debugger and crash_file.exists():
                plan = replace(plan, wrapped=crash_file.read_text())
                print(f"gpucts: running it again, with that process under {self._name}", file=sys.stderr)
                self._run_plan(plan, environment, request, take_card)
        return observation_in(*answer, output="")

    def _run_plan(
        self, plan: Plan, environment: Mapping[str, str], request: object, take_card: TakeCard
    ) -> _Answer:
        sys.stdout.flush()
        answers: list[_Answer | None] = []
        with _leaving_ctrl_c_to_others() as presses, closing(self._started(plan, environment)) as program:
            while channel := program.accept():  # once for each `run` in a debugger
                with channel:
                    answers.append(_exchange(channel, request, take_card))
        answer, status = answers[-1] if answers else None, program.process.returncode
        left_pdb = answer and answer[0] == "exception" and answer[1].startswith("BdbQuit")
        if left_pdb or (presses and not answer and not self._is_debugger):
            raise KeyboardInterrupt
        ending = serving.ending(status)
        if not answers:
            raise Unsupported(f"{self._name or 'the interpreter'} {ending} before the input could run")
        if not answer and self._is_debugger:
            return "crash", f"the worker ended under {self._name} without a result"
        if not answer:
            return "crash", f"the worker {ending}" + (f" under {self._name}" if self._name else "")
        self.complaint = f"{self._name} {ending}" if status and self._name and not self._is_debugger else ""
        return answer

    def _started(self, plan: Plan, environment: Mapping[str, str]) -> Program:
        try:
            return Program(plan, environment)
        except OSError as error:
            raise BadInput(f"cannot start {error.filename}: {error.strerror}") from error


def _exchange(channel: socket.socket, request: object, take_card: TakeCard) -> _Answer | None:
    """Returns None if the worker ends without an answer."""
    try:
        wire.send(channel, serving.serve)
        wire.send(channel, request, ToWorker)
        while (answer := wire.receive(channel, Arriving))[0] == serving.WANTS_GPU:
            take_card()
            wire.send(channel, None)
    except (OSError, EOFError):
        return None
    return answer[0], answer[1]


@contextmanager
def _leaving_ctrl_c_to_others() -> Iterator[list[int]]:
    """Yields a list that grows with each Ctrl-C. The worker or its debugger gets it too, and decides."""
    presses: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, previous)
