"""A planted fault, from the search through shrinking to the replay and the standalone script."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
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
    assert "driver.import_fd(" in saved.with_suffix(".py").read_text()
