"""Worker side: runs a program's steps, once while observing or round after round to look for leaks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic

from gpucts.host import Call, Host, Unsupported
from gpucts_cases.kits.steps import journal
from gpucts_cases.kits.steps.interpreter import DryInterpreter, Interpreter
from gpucts_cases.kits.steps.journal import Entry, Part
from gpucts_cases.kits.steps.lines import for_the_checks
from gpucts_cases.kits.steps.step import AnyStep

_unfinished: set[object] = set()
"""Keeps the variables of a pass that ended early alive. Freeing them out of order can abort torch."""


class Executor(Generic[AnyStep]):
    """Whatever touches the thing under test goes through `run`, `set_up` or `observe`, as lines of Python.

    The script for a failure is the journal of those lines, so it cannot differ from what ran.
    A subclass's constructor takes the call and the host, as the leak rule requires.
    """

    helpers: ClassVar[str]
    """The module with all that the lines may use."""
    counters: str = "{}"
    """An expression for the levels that a leak would raise. See counters.py for their names."""

    def __init__(self, steps: Sequence[AnyStep], call: Call, host: Host) -> None:
        self.steps, self.call, self.host = steps, call, host
        self.number = 0
        """Of the present step, from 1."""
        self.part = Part.STEPS
        self.stopped = False
        """A subclass sets it when the program cannot go on. There is then no cleanup."""
        self._interpreter = (DryInterpreter if call.get("dry run") else Interpreter)(self.helpers, host)
        self._rounds = self._entries = self._latest_run = 0
        self._journal: Mapping[str, str] = call.get("journal", {})
        if self._journal:
            journal.begin(self._journal["path"])

    def start(self) -> None:
        """Begins a pass over the steps, with a new model."""

    def take(self, step: AnyStep) -> None:
        """Runs a step's code, applies it to the model and, while `observing`, notes what came of it."""
        raise NotImplementedError

    def clean_up(self) -> None:
        """Ends a pass by releasing all that it has made."""

    def close(self) -> None:
        """Ends the threads and processes that all passes have shared."""

    @property
    def observing(self) -> bool:
        return self.part is Part.STEPS

    def play(self) -> None:
        """One pass over the steps."""
        self.number = 0
        _unfinished.add(self)
        self.start()
        for step in self.steps:
            self.number += 1
            self.take(step)
            if self.stopped:
                return
        self.number += 1
        self.clean_up()
        _unfinished.discard(self)

    def run_round(self) -> None:
        self.play_round(Part.ROUND)

    def play_round(self, part: Part) -> None:
        """A subclass that can do the same with twice the memory calls this from `run_doubled_round`."""
        if self._journal.get("until") == Part.STEPS:
            self._end_the_journal()
        self.part, self._rounds = part, self._rounds + 1
        self.play()
        if self._journal.get("until") == part:
            self._note(Part.COUNTERS, self.counters)
            self._end_the_journal()

    def _end_the_journal(self) -> None:
        self._journal = {}
        raise Unsupported("the journal has all that the script needs")

    def read_counters(self) -> Mapping[str, int]:
        levels: Mapping[str, int] = self._interpreter.evaluate(self.counters)
        return levels

    def set_up(self, lines: Iterable[str]) -> None:
        """For what all passes share, such as threads and processes."""
        self._note(Part.SETUP, code := "\n".join(lines))
        self._interpreter.run(code)

    def run(self, lines: Iterable[str], guards: Sequence[str] = ()) -> None:
        """`guards` are for the script. They swallow the errors that the caller would accept."""
        if code := "\n".join(lines):
            self._latest_run = self._entries
            self._note(self.part, code, guards)
            self._interpreter.run(code)

    def compute(self, variable: str, lines: Iterable[str]) -> None:
        """For lines that only set a variable for the checks."""
        self._note(self.part, code := "\n".join(lines), only_for=variable)
        self._interpreter.run(code)

    def accept_error(self) -> None:
        """Says that the lines of the latest `run` raised an error which the program asked for."""
        if self._journal:
            journal.append(self._journal["path"], self._latest_run)

    def observe(self, expression: str) -> Any:
        self._note(self.part, for_the_checks(expression))
        return self._interpreter.evaluate(expression)

    def _note(self, part: Part, code: str, guards: Sequence[str] = (), only_for: str = "") -> None:
        if self._journal:
            journal.append(
                self._journal["path"], Entry(part, self.number, self._rounds, code, guards, only_for)
            )
            self._entries += 1
