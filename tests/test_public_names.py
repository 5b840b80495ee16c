"""What a program written against the first release can rely on. Never edit stored/names.json."""

import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from gpucts.known import entries

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/stored/names.json").read_text())


@pytest.mark.parametrize("module", RELEASED["modules"])
def test_modules_and_their_names_stay_importable(module):
    assert [
        name for name in RELEASED["modules"][module].split() if not hasattr(import_module(module), name)
    ] == []


def test_an_old_name_is_the_very_object_of_the_new_one():
    from gpucts import known, trials, workers
    from gpucts.engine import pool, tester

    assert (known.load, trials.Tester, workers.Workers) == (entries.load, tester.Tester, pool.Workers)
    with pytest.raises(AttributeError):
        _ = workers.NoSuchName


def test_a_fresh_process_can_begin_with_any_old_name():
    program = """if True:
        import importlib, os, sys
        import numpy, pytest, hypothesis
        def fails(module):
            if not (pid := os.fork()):
                importlib.import_module(module)
                os._exit(0)
            return os.waitpid(pid, 0)[1]
        sys.exit(any(map(fails, sys.argv[1:])))
    """
    modules = [name for name in RELEASED["modules"] if re.fullmatch(r"gpucts\.\w+", name)]
    run = subprocess.run([sys.executable, "-c", program, *modules], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_known_defects_keep_their_ids():
    assert set(RELEASED["known defects"].split()) <= {f"{d.subsystem}.{d.id}" for d in entries.load_all([])}


def test_the_manual_lists_names_that_exist():
    rows = re.findall(
        r"^\| `(gpucts[\w.]*)` \| (.*?) \|", (ROOT / "docs/public-names.md").read_text(), re.MULTILINE
    )
    assert len(rows) > 15
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(import_module(module), name), f"{module}.{name}"
