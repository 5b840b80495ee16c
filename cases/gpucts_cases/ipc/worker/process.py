"""One of the processes that share tensors."""

import textwrap
import warnings
from typing import Any

import torch

from gpucts.host import Host
from gpucts_cases.kits.steps.interpreter import Interpreter


class Process(Interpreter):
    """The lines of `setup` make its global variables."""

    def __init__(self, helpers: str, setup: str, host: Host) -> None:
        super().__init__(helpers, host)
        self.run(setup)

    def call(self, body: str, message: object = None, thread: int = 0) -> Any:
        """Runs the lines as a function's body, so that their variables keep no tensor alive."""
        self.run("def body(message):\n" + textwrap.indent(body, " "))
        function, results = self.variables.pop("body"), []
        if not thread:
            return function(message)
        self.variables["threads"].run(thread)(lambda: results.append(function(message)))
        return results[0]


def fork_and_wait() -> int | None:
    """Returns the exit status of a child that does nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about the other threads, which are all idle
        (child := torch.multiprocessing.get_context("fork").Process()).start()
    child.join()
    return child.exitcode
