"""The `gpucts` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from gpucts import __version__
from gpucts.errors import BadInput
from gpucts.subsystem import CASES_PACKAGE, cases_folder

_COMMANDS = {
    "doctor": ("gpucts.doctor", "show this host's devices and what can be checked on them"),
    "replay": ("gpucts.replay", "judge a saved failure again"),
    "compare": ("gpucts.fleet.compare", "show what changed between two nights' reports"),
    "merge": ("gpucts.fleet.merge", "join the reports of shards and machines"),
    "html": ("gpucts.fleet.html", "write one self-contained page about one or more nights"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise BadInput(message)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        return _run(words[1:])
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
        print(f"gpucts: {error}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED


def _run(words: list[str]) -> int:
    """Runs the installed cases, whatever pytest configuration the current folder holds."""
    own = ["-p", "gpucts.plugin", "--noconftest", f"--config-file={os.devnull}"]
    own += [f"--rootdir={cases_folder()}", "--pyargs", CASES_PACKAGE]
    own += ["-o", f"cache_dir={Path('.pytest_cache').absolute()}"]  # not inside the installation
    return pytest.main([*own, *words])
