"""Starts pytest on the installed cases, whatever configuration the current folder holds."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from gpucts import plugin
from gpucts.registry import CASES_PACKAGE, cases_folder


def run_suite(words: Sequence[str], plugins: Sequence[object] = ()) -> int:
    own = ["-p", "gpucts.plugin", "--noconftest", f"--config-file={os.devnull}"]
    own += [f"--rootdir={cases_folder()}", "--ids-as-arguments", "--pyargs", CASES_PACKAGE]
    own += ["-o", f"cache_dir={Path('.pytest_cache').absolute()}"]  # keeps it out of the installation
    own += ["--parallel-by-default"]
    own += ["--assert=plain"]  # rewriting Hypothesis's asserts takes seconds if it cannot be cached
    # The plugin is also passed as an object, since pytest rejects a bad option before it reads -p.
    return pytest.main([*own, *words], [plugin, *plugins])
