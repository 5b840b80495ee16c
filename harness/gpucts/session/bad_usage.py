"""Writes a red report when pytest rejects the command line, so that CI cannot pick up an old green one."""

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


def read_leniently(config: pytest.Config) -> tuple[argparse.Namespace, Sequence[str]]:
    words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
    with suppress(ValueError):  # pytest has not read its configuration file yet
        words = [*config.getini("addopts"), *words]
    return parse_leniently(words)


def parse_leniently(words: Sequence[str]) -> tuple[argparse.Namespace, Sequence[str]]:
    """Returns gpucts's options as unvalidated text, and the remaining arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)

    def add(*flags: str, action: str = "store", default: object = None, **strict: Any) -> None:
        if action != "store_true":
            parser.add_argument(*flags, action=action, default=default, nargs="?", const=default or "")

    options.add_run_options(add)
    parser.add_argument("--junitxml", "--junit-xml", dest="xmlpath", nargs="?")
    return parser.parse_known_args(words)


def cause_in(message: str) -> str:
    """Returns an error of pytest's without the usage text that comes before it."""
    return message[max(message.find("error: "), 0) :].strip()


def report(option: argparse.Namespace, other_words: Sequence[str], message: str) -> None:
    """Writes the report, unless --report-dir or --label is itself invalid or another run is using it."""
    if any(flag in other_words for flags in options.LISTING_OPTIONS.values() for flag in flags):
        return
    with suppress(argparse.ArgumentTypeError, BadInput, OSError):
        controller.replace_junitxml(option, message)
        option.report_dir, option.profile, option.shard = options.user_path(option.report_dir), "", None
        option.label = None if option.label is None else options.label(option.label)
        with reportdir.claimed(option.report_dir, option.label):
            reportdir.retire(option.report_dir, option.label)
            controller.report_no_start(option, message)
