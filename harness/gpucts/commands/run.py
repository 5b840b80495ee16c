"""`gpucts run`: runs pytest on the installed cases, with gpucts's own terminal output."""

import argparse
import sys

from gpucts import launch
from gpucts.session import options
from gpucts.session.display import Display

_OF_PYTEST = {
    "-k": ("EXPRESSION", "run only the cases whose ids match"),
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
        epilog="Exit status: 0 passed, 1 failed, 2 interrupted, 4 bad usage or unusable host, "
        "5 nothing selected.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=28, width=100),
    )
    options.add_run_options(parser.add_argument)
    theirs = parser.add_argument_group("options of pytest (all its others work too)")
    for flag, (value, meaning) in _OF_PYTEST.items():
        theirs.add_argument(flag, metavar=value, help=meaning)
    flags = {
        "-x": "stop at the first failure",
        "-v": "show pytest's own output",
        "--pytest-help": "list all of pytest's options",
    }
    for flag, meaning in flags.items():
        theirs.add_argument(flag, action="store_true", help=meaning)
    return parser.format_help()
