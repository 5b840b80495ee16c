"""A command line that pytest refuses must not leave the last run's green report in place."""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pytest

from gpucts.errors import BadInput
from gpucts.reports import reportdir
from gpucts.session import controller, options

_ONLY_LISTING = {"--collect-only", "--co", "--setup-only", "--setup-plan", "--fixtures", "--help", "-h"}


def read_leniently(config: pytest.Config) -> tuple[argparse.Namespace, Sequence[str]]:
    """Our options as text, whatever is wrong with them, and the other words."""
    words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
    with suppress(ValueError):  # pytest has not come as far as its configuration file
        words = [*config.getini("addopts"), *words]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)

    def add(*flags: str, action: str = "store", default: object = None, **strict: Any) -> None:
        if action != "store_true":
            parser.add_argument(*flags, action=action, default=default, nargs="?", const=default or "")

    options.add_run_options(add)
    parser.add_argument("--junitxml", "--junit-xml", dest="xmlpath", nargs="?")
    return parser.parse_known_args(words)


def report(option: argparse.Namespace, other_words: Sequence[str], message: str) -> None:
    """Does nothing where the options do not say whose reports these would be, or another run holds them."""
    if _ONLY_LISTING & {*other_words}:
        return
    with suppress(argparse.ArgumentTypeError, BadInput, OSError):
        controller.replace_junitxml(option, message)
        option.report_dir, option.profile, option.shard = options.user_path(option.report_dir), "", None
        option.label = None if option.label is None else options.label(option.label)
        with reportdir.claimed(option.report_dir, option.label):
            reportdir.retire(option.report_dir, option.label)
            controller.report_no_start(option, message)
