"""A planted fault, from the search through shrinking to the replay and the standalone script."""

import ast
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gpucts.script import bundle

ROOT = Path(__file__).resolve().parents[2]
PATHS = os.pathsep.join(str(ROOT / folder) for folder in ("mutants/site", "harness", "reference", "cases"))


def python(*words, **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_a_failing_sequence_shrinks_replays_and_stands_alone(tmp_path):
    planted = {"PYTHONPATH": PATHS, "GPUCTS_FAULT": f"{ROOT}/mutants/faults/vmm.py:wrong_fd_imported"}
    options = ["--device=cpu", "-k", "vmm.one_process", f"--report-dir={tmp_path}", "--shrink-timeout=60"]
    assert python("-m", "gpucts", "run", *options, **planted).returncode == 1
    saved = tmp_path / "failures/cpu/vmm.one_process.json"
    assert len(json.loads(saved.read_text())["call"]["steps"]) <= 14
    assert python("-m", "gpucts", "replay", saved, **planted).returncode == 1
    # The script holds its own copy of the stand-in, which is sound.
    alone = python("-I", "-S", saved.with_suffix(".py"))
    assert alone.returncode == 0, alone.stderr
    assert "This value is right here." in alone.stdout


@pytest.mark.parametrize("module", ["run", "probe"])
def test_worker_modules_share_no_name(module):
    names = Counter()
    for source in bundle(["gpucts.host", f"gpucts_cases.vmm.{module}"]).values():
        for node in ast.parse(source).body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            names.update(filter(None, (getattr(t, "id", getattr(t, "name", None)) for t in targets)))
    assert [name for name, count in names.items() if count > 1] == []
