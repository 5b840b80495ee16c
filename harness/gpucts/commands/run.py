"""`gpucts run`: pytest on the installed cases, with a terminal of our own."""

import argparse
import sys

from gpucts.session import launch, options
from gpucts.session.display import Display

_OF_PYTEST = {
    "-k": ("EXPRESSION", "only the cases whose ids match"),
    "-n": ("N", "run N cases at a time"),
    "--tx": ("SPEC", "run cases on another machine too; repeatable"),
}


def run(words: list[str]) -> int:
    if {"-h", "--help"} & {*words}:
        print(_help(), end="")
        return 0
    if "--pytest-help" in words:
        return launch.run_suite(["--help"])
    display = Display(sys.stdout)
    status = launch.run_suite(["--capture=sys", *words], [display])  # the display keeps the real stream
    display.conclude(status)
    return status


def _help() -> str:
    parser = argparse.ArgumentParser(
        "gpucts run",
        usage="%(prog)s [OPTION...]",
        description="Run the suite, and write a JUnit report for each device.",
        epilog="Exit status: 0 green, 1 red, 2 interrupted, 4 bad usage or unfit host, 5 nothing selected.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=28, width=100),
    )
    options.add_run_options(parser.add_argument)
    theirs = parser.add_argument_group("from pytest, whose other options work too")
    for flag, (value, meaning) in _OF_PYTEST.items():
        theirs.add_argument(flag, metavar=value, help=meaning)
    flags = {"-x": "stop at the first failure", "-v": "pytest's own output", "--pytest-help": "list them all"}
    for flag, meaning in flags.items():
        theirs.add_argument(flag, action="store_true", help=meaning)
    return parser.format_help()
