"""The options that `run`, `list` and `doctor` share: gpucts's own, and the most useful ones of pytest."""

import argparse
from itertools import pairwise

from gpucts.commands.config_file import CommandLine
from gpucts.session import options

_SELECTING = ("--subsystem=", "--require=", "-k=", "-m=")


def _processes(text: str) -> int | None:
    if text in ("auto", "logical"):
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, or auto, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser, verbose: str = "show pytest's own output") -> None:
    """pytest parses its own options. They are named here for --help, and as keys of gpucts.toml."""
    parser.usage, parser.allow_abbrev = "%(prog)s [ID...] [OPTION...]", False
    options.add_run_options(parser.add_argument)
    add = parser.add_argument_group("options of pytest (all its others work too)").add_argument
    add("-k", metavar="EXPRESSION", help="select the cases whose ids match")
    add("-m", metavar="MARKS", help="select the cases with these marks, such as faults_gpu")
    add("--lf", "--last-failed", action="store_true", help="select the cases that failed last time")
    add("-n", "--numprocesses", type=_processes, metavar="N", help="run N cases at a time; 0 is one process")
    add("--tx", action="append", metavar="SPEC", help="run cases on another machine too; repeatable")
    add("-x", "--exitfirst", action="store_true", help="stop at the first failure")
    add("--maxfail", type=int, metavar="N", help="stop after N failures")
    add("--junitxml", "--junit-xml", type=options.user_path, metavar="FILE", help="write pytest's JUnit too")
    add("-v", "--verbose", action="store_true", help=verbose)


def words_for_pytest(arguments: argparse.Namespace) -> list[str]:
    """Ids and --lf say exactly which cases to run, so they win over the file's selection and requirements."""
    line: CommandLine = arguments.command_line
    pairs = pairwise(["", *arguments.leftovers])  # a word that follows an unknown option may be its value
    has_ids = any(word[:1] != "-" and (before[:1] != "-" or "=" in before) for before, word in pairs)
    if not (has_ids or {"--lf", "--last-failed"} & {*line.typed}):
        return line.words
    return [*(word for word in line.from_file if not word.startswith(_SELECTING)), *line.typed]
