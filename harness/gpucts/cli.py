"""The `gpucts` command."""

import argparse
import atexit
import gc
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import NoReturn

from gpucts import __version__
from gpucts.commands import config_file
from gpucts.engine.servers import starting_early
from gpucts.errors import BadInput, never_raise_warnings
from gpucts.util.text import printable

_COMMANDS = {
    "run": ("gpucts.commands.run", "run the suite, and write a JUnit report for each device"),
    "list": ("gpucts.commands.list", "print the ids of the cases, one a line"),
    "doctor": ("gpucts.commands.doctor", "show this host's devices and what can be checked on each"),
    "known": ("gpucts.commands.known", "list the known defects, worst first, or show one in full"),
    "replay": ("gpucts.commands.replay", "run a saved failure again and check its result"),
    "draft": ("gpucts.commands.draft", "turn a saved failure into a bug report or a known-defect entry"),
    "bisect": ("gpucts.commands.bisect", "find the torch build that introduced or fixed a saved failure"),
    "compare": ("gpucts.commands.compare", "show what changed between two sets of reports"),
    "merge": ("gpucts.commands.merge", "combine the reports of several shards or machines"),
    "html": ("gpucts.commands.html", "write a self-contained HTML page from one or more report folders"),
}
_TAKE_PYTESTS_OPTIONS = ("run", "list", "doctor")
_NEED_TORCH = ("run", "doctor", "replay", "draft")
_INTERRUPTED, _BAD_USAGE = 2, 4  # as in pytest, which is slow to import


class _BadUsage(BadInput):
    def __init__(self, message: str, usage: str) -> None:
        super().__init__(message)
        self.usage = usage


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _BadUsage(message, self.format_usage())


def main(argv: Sequence[str] | None = None) -> int:
    never_raise_warnings()
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may lack signs such as ×
    words = list(sys.argv[1:] if argv is None else argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(gc.freeze)  # skips the slow last collection
    with _importing_torch(words):
        return _dispatch(words)


def _importing_torch(words: list[str]) -> AbstractContextManager[None]:
    """Lets the import of torch overlap with gpucts's own, if the command will need it."""
    if not words or words[0] not in _NEED_TORCH:
        return nullcontext()
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--python", metavar="PATH")
    parser.add_argument("--driver-library", "--help", "-h", dest="without_torch", nargs="?", const=True)
    try:
        options, _ = parser.parse_known_args(config_file.complete(words[1:], parser, set).words)
    except BadInput:
        return nullcontext()
    return nullcontext() if options.without_torch else starting_early(options.python)


def _dispatch(words: list[str]) -> int:
    line = config_file.CommandLine(words)
    try:
        name = words[0] if words and words[0] in _COMMANDS else _show_commands(words)
        parser, rest = _parser_of(name), words[1:]
        kinds = config_file.subcommands(parser)
        kind = [rest.pop(0)] if rest and rest[0] in kinds else []
        line = config_file.complete(rest, kinds[kind[0]] if kind else parser, _all_keys)
        if kinds and not kind:
            parser.parse_args(rest)  # shows the help, or says that the subcommand is missing
        arguments = _parse(name, parser, kind, line)
        arguments.command_line = line
        return int(_module_of(name).run(arguments))
    except BadInput as error:
        usage = error.usage if isinstance(error, _BadUsage) else ""
        print(printable(f"{usage}gpucts: {error}"), file=sys.stderr)
        line.explain()
        return _BAD_USAGE
    except SystemExit as done:  # argparse ends --help and --version this way
        return int(done.code or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _show_commands(words: Sequence[str]) -> NoReturn:
    """Handles --help, --version, and a command that is missing or unknown."""
    parser = _Parser(prog="gpucts", description="A conformance and regression suite for PyTorch on GPUs.")
    parser.add_argument("--version", action="version", version=f"gpucts {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, purpose) in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    parser.parse_args(words)
    parser.error("the command must come first")


def _module_of(name: str) -> ModuleType:
    return importlib.import_module(_COMMANDS[name][0])


def _parser_of(name: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"gpucts {name}",
        description=_COMMANDS[name][1],
        formatter_class=partial(argparse.HelpFormatter, max_help_position=28),
    )
    _module_of(name).add_arguments(parser)
    for each in config_file.subcommands(parser).values() or [parser]:
        config_file.add_options(each)
    return parser


@cache
def _all_keys() -> set[str]:
    return {key for name in _COMMANDS for key in config_file.options_of(_parser_of(name))}


def _parse(
    name: str, parser: argparse.ArgumentParser, kind: list[str], line: config_file.CommandLine
) -> argparse.Namespace:
    """For a command that takes pytest's options, `leftovers` has the words that only pytest can read."""
    if name != "run" and not {"-h", "--help"} & {*line.typed}:  # a run must report the problem too
        line.require_valid_file()
    if name not in _TAKE_PYTESTS_OPTIONS:
        return parser.parse_args([*kind, *line.words])
    try:
        arguments, leftovers = parser.parse_known_args(line.words)
    except _BadUsage:
        if name == "doctor":
            raise
        return argparse.Namespace(leftovers=line.words)  # pytest may still understand it, as it does -xq
    arguments.leftovers = leftovers
    return arguments
