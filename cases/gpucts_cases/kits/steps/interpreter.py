"""Runs lines of Python among the helpers that they call."""

import functools
import importlib
import textwrap
from types import CodeType
from typing import Any

from gpucts.host import Host


@functools.lru_cache(maxsize=4096)
def _compiled(code: str, mode: str) -> CodeType:
    return compile(textwrap.dedent(code), "<steps>", mode)


class Interpreter:
    """Its variables begin as those of the module `helpers`, and `host`."""

    def __init__(self, helpers: str, host: Host) -> None:
        self.variables: dict[str, Any] = vars(importlib.import_module(helpers)) | {"host": host}

    def run(self, code: str) -> None:
        exec(_compiled(code, "exec"), self.variables)

    def assign(self, name: str, value: object) -> None:
        """Sets a variable to a value that no line can spell, such as an `Fd` from another process."""
        self.variables[name] = value

    def evaluate(self, expression: str) -> Any:
        return eval(_compiled(expression, "eval"), self.variables)


class DryInterpreter(Interpreter):
    """Runs nothing, so that an executor only writes its journal. Every expression gives 0."""

    def run(self, code: str) -> None:
        pass

    def evaluate(self, expression: str) -> Any:
        return 0
