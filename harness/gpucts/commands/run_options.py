"""The options that `run`, `list` and `doctor` share: gpucts's own, and the most useful ones of pytest."""

import argparse

from gpucts.session import options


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
