"""--trace on the stand-in, with the snapshots that training_job.py made on an H100."""

import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RECORDED_PEAKS = {"wrapped.classic": 2464153600, "expandable.expandable": 1700790272}


@pytest.fixture
def replay(python, tmp_path):
    def replay(name, *modes, status=0, **variables):
        packed = ROOT / f"tests/cuda/card/training-{name}.pickle.xz"
        (tmp_path / f"{name}.pickle").write_bytes(lzma.decompress(packed.read_bytes()))
        command = [sys.executable, "-m", "gpucts", "run", f"--python={python}", "--device=cuda:0"]
        command += [f"--trace={name}.pickle", "--shrink-timeout=2"]
        command += [f"allocator.trace.{name}.{mode}" for mode in modes]
        ended = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert ended.returncode == status, ended.stdout + ended.stderr
        cases = json.loads((tmp_path / "reports/run-cuda-0.json").read_text())["cases"]
        return next(case for case in cases if ".trace." in case["id"])

    return replay


@pytest.mark.parametrize("job", RECORDED_PEAKS)
def test_a_replay_reproduces_the_peak_of_the_job(replay, job):
    assert replay(*job.split("."))["costs"]["peak reserved"]["value"] == RECORDED_PEAKS[job]


def test_a_job_that_does_not_fit_is_a_skip_that_says_what_it_needs(replay, monkeypatch):
    monkeypatch.delenv("GPUCTS_STAND_IN_FILE", raising=False)  # or other tests' contexts would fill the GPU
    case = replay("wrapped", "classic", status=1, GPUCTS_STAND_IN_MIB="1800")  # red, since nothing ran
    assert case["outcome"] == "skipped"
    assert "needs at least" in case["message"]


def test_a_fault_fails_the_replay(replay, tmp_path):
    (fault := tmp_path / "fault.py").write_text(
        "from planting import fault\n@fault()\ndef it(torch):\n  torch.cuda.empty_cache = lambda: None"
    )
    planted = {"GPUCTS_FAULT": f"{fault}:it", "PYTHONPATH": f"{ROOT}/mutants/site"}
    case = replay("expandable", "classic", status=1, **planted)
    assert case["outcome"] == "failed"
    assert "stay reserved" in case["message"]
