"""The `gpucts` command."""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import pytest

from gpucts import __version__
from gpucts.errors import BadInput, never_raise_warnings
from gpucts.util.text import printable

_COMMANDS = {
    "doctor": ("gpucts.commands.doctor", "show this host's devices and what can be checked on each"),
    "known": ("gpucts.commands.known", "list the known defects, worst first, or show one in full"),
    "replay": ("gpucts.commands.replay", "run a saved failure again and check its result"),
    "draft": ("gpucts.commands.draft", "turn a saved failure into a bug report or a known-defect entry"),
    "bisect": ("gpucts.commands.bisect", "find the torch build that introduced or fixed a saved failure"),
    "compare": ("gpucts.commands.compare", "show what changed between two sets of reports"),
    "merge": ("gpucts.commands.merge", "combine the reports of several shards or machines"),
    "html": ("gpucts.commands.html", "write a self-contained HTML page from one or more report folders"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise BadInput(message)


def main(argv: Sequence[str] | None = None) -> int:
    never_raise_warnings()
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may lack signs such as ×
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        return int(importlib.import_module("gpucts.commands.run").run(words[1:]))
    parser = _Parser(prog="gpucts", description="A conformance and regression suite for PyTorch on GPUs.")
    parser.add_argument("--version", action="version", version=f"gpucts {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the suite; takes any pytest option")
    for name, (module_name, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if words[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = parser.parse_args(words)
        return int(arguments.run(arguments))
    except BadInput as error:
        print(printable(f"gpucts: {error}"), file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED
