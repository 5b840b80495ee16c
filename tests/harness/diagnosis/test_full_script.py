"""A full script exits as its own text and the drafted issue say."""

import os
import shutil
import subprocess
import sys
import venv

import numpy as np
import pytest

from gpucts.diagnosis import script
from gpucts.engine.results import Failure
from gpucts.host import Host
from gpucts.repro.reproducer import Reproducer
from gpucts.subsystem import Property
from gpucts.triage import issue
from gpucts.verdict import Mismatch

WORKER = """
import os, time

def run(call, host):
    fault = os.environ["FAULT"]
    if fault == "crash":
        os.kill(os.getpid(), 9)
    if fault == "hang":
        time.sleep(600)
    if fault == "exception":
        raise RuntimeError("planted")
    if fault == "library":
        print(host.library)
    if fault == "tensor":
        import torch
        return {"sizes": (1, 2), "name": "Γ", "parts": [torch.tensor([0.1, torch.nan], dtype=torch.float16)]}
    return {"sizes": (1, 2 if fault else 3), "name": "Γ"}
"""
SEEN = {"sizes": (1, 2), "name": "Γ"}


@pytest.fixture
def written(tmp_path, monkeypatch):
    (tmp_path / "made_up_worker.py").write_text(WORKER, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)

    def write(kind, mismatch, seen=None, **more):
        checked = Property("p", "made_up_worker:run", print, str)
        source = script.write(checked, Failure({}, kind, [mismatch], "", seen), Host("cpu"), "title", **more)
        (tmp_path / "script.py").write_text(source, encoding="utf-8")
        saved = Reproducer("op.a", "op", "p", "cpu", "title", {}, True, {})
        return source, issue.render(saved, source, False, True).replace(source.rstrip(), "")

    return write


@pytest.fixture
def run(tmp_path):
    def run(fault, *words, python=sys.executable, **variables):
        environment = os.environ | {"FAULT": fault, "PYTHONIOENCODING": "ascii"} | variables
        command = [python, tmp_path / "script.py", *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize("kind", ["exception", "crash", "hang", "wrong"])
def test_it_exits_1_with_the_defect_and_0_without(written, run, kind):
    mismatch = Mismatch("size", "", ("sizes", 1), (), 2, "got != 3")
    limit = {"hang_seconds": 3} if kind == "hang" else {}
    texts = written(kind, mismatch, SEEN if kind == "wrong" else None, **limit)
    assert (run(kind).returncode, run("").returncode) == (1, 0)
    assert all("exits 1 if the failure shows, and 0 if it does not" in text for text in texts)


@pytest.mark.parametrize(
    ("fault", "seen"), [("wrong", SEEN), ("tensor", SEEN | {"parts": [np.array([0.1, np.nan], np.float16)]})]
)
def test_one_that_cannot_judge_knows_the_failing_results_and_promises_no_more(written, run, fault, seen):
    texts = written("wrong", Mismatch("a law", ""), seen)
    assert (run(fault).returncode, run("").returncode) == (1, 2)
    for text in texts:
        assert "Otherwise it exits 2" in text
        assert "and 0" not in text
        assert "exits 0" not in text


def test_a_traceback_shows_the_line_of_the_worker_code(written, run):
    written("exception", Mismatch("exception", ""))
    assert 'raise RuntimeError("planted")' in run("exception").stderr


def test_hip_is_found_under_a_versioned_name(written, run, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libamdhip64.so.7"], check=True)
    written("exception", Mismatch("exception", ""))
    assert run("library", "rocm:0", LD_LIBRARY_PATH=str(tmp_path)).stdout.startswith("libamdhip64.so.7\n")
    venv.create(tmp_path / "env")
    (wheel := next(tmp_path.glob("env/lib/*/site-packages")) / "_rocm_sdk_core/lib").mkdir(parents=True)
    library = (tmp_path / "libamdhip64.so.7").rename(wheel / "libamdhip64.so.7")
    assert run("library", "rocm:0", python=tmp_path / "env/bin/python").stdout.startswith(f"{library}\n")
