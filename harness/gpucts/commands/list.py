"""`gpucts list`: prints the ids of the cases that `gpucts run` would run. It needs no torch and no GPU."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

import pytest

from gpucts import launch
from gpucts.commands import run_options
from gpucts.errors import BadInput
from gpucts.session import bad_usage, caseid
from gpucts.util.stdout import print_result
from gpucts.util.text import printable


class _Collected:
    """A pytest plugin that notes which cases a command line selects."""

    def __init__(self) -> None:
        self.selected: list[str] = []
        self.interrupted = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.selected = [item.nodeid for item in session.items]

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt


def selected_ids(words: Sequence[str]) -> list[str]:
    """Returns the ids that the options of a run select. Raises BadInput if the run would reject them."""
    found, output, errors = _Collected(), io.StringIO(), io.StringIO()
    with redirect_stdout(output), redirect_stderr(errors):
        status = launch.run_suite(["--collect-only", "-qqq", "--assume-devices", *words], [found])
    if found.interrupted:
        raise KeyboardInterrupt
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        printed = errors if status == pytest.ExitCode.USAGE_ERROR else output
        raise BadInput(bad_usage.cause_in(printed.getvalue().removeprefix("ERROR: ")))
    return sorted({case.case for case in map(caseid.from_node_id, found.selected) if case})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_options.add_arguments(parser)
    parser.epilog = "It takes the options of `gpucts run`, and exits 5 if they select nothing."


def run(arguments: argparse.Namespace) -> int:
    ids = selected_ids(run_options.words_for_pytest(arguments))
    if not ids:
        print("gpucts: no case was selected", file=sys.stderr)
        return pytest.ExitCode.NO_TESTS_COLLECTED
    print_result(printable("\n".join(ids)))
    return 0
