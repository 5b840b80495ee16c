"""`gpucts run`: runs pytest on the installed cases, with gpucts's own terminal output."""

import argparse
import sys

import pytest

from gpucts import launch
from gpucts.commands import run_options
from gpucts.commands.config_file import CommandLine
from gpucts.errors import BadInput
from gpucts.session import bad_usage
from gpucts.session.display import Display
from gpucts.util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_options.add_arguments(parser)
    parser.add_argument("--pytest-help", action="store_true", help="list all of pytest's options")
    parser.epilog = (
        "An ID is a case's id, or its first parts; `gpucts list` prints them. "
        "Exit status: 0 passed, 1 failed, 2 interrupted, 4 bad usage or unusable host, 5 nothing selected."
    )


def run(arguments: argparse.Namespace) -> int:
    line: CommandLine = arguments.command_line
    if "--pytest-help" in line.typed:
        return launch.run_suite(["--help"])
    try:
        line.require_valid_file()
    except BadInput as error:
        bad_usage.report(*bad_usage.parse_leniently(line.words), printable(str(error)))
        raise
    words = ["--capture=sys"]  # the display keeps the real stream
    if line.file:
        words.append(f"--settings-from={line.file}")
    if line.overrides_default_file:
        words.append("--replay-without-settings")
    display = Display(sys.stdout)
    status = launch.run_suite([*words, *run_options.words_for_pytest(arguments)], [display])
    display.conclude(status)
    if status == pytest.ExitCode.USAGE_ERROR:
        line.explain()
    return status
