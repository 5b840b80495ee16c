"""Compiling ahead for a torch that has no bytecode."""

import compileall
import os
import subprocess
import sys
from unittest import mock

import pytest

from gpucts.host import Host
from gpucts.worker.scripts import run_script

PROGRAM = """
import contextlib, os, pathlib, sys, time
from gpucts.worker.bytecode import compiling_ahead
scratch, cores, expected = pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:])
with compiling_ahead(str(scratch), cores):
    while len([*scratch.glob("**/torch/**/*.pyc")]) < expected:
        time.sleep(0.01)
with contextlib.suppress(ChildProcessError):
    sys.exit(f"a helper is left: {os.wait()}")
pathlib.Path("torch/edited.py").write_text("value = 'as edited'")
compiled = []
sys.addaudithook(lambda event, details: event == "compile" and compiled.append(os.path.basename(details[1])))
import torch.nn.layer, torch.edited
print(torch.nn.layer.value, torch.edited.value, compiled.count("layer.py"))
"""


@pytest.fixture
def installation(tmp_path):
    sources = {"__init__": "", "nn/__init__": "", "nn/layer": "value = 1", "edited": "", "broken": "("}
    for name, source in sources.items():
        (path := tmp_path / f"site/torch/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (tmp_path / "site/sympy.py").touch()
    (tmp_path / "scratch").mkdir()
    return tmp_path / "site"


def imported(installation, cores, expected):
    """What the modules hold, and how often the importing process had to compile the unchanged one."""
    command = [sys.executable, "-B", "-c", PROGRAM, installation.parent / "scratch", cores, expected]
    output = subprocess.check_output([*map(str, command)], cwd=installation, text=True, timeout=120)
    assert len([*installation.parent.glob("scratch/**/torch/**/*.pyc")]) == expected
    return output.strip()


def test_the_import_uses_what_is_current_and_leaves_the_installation_alone(installation):
    before = sorted(installation.rglob("*"))
    assert imported(installation, cores=4, expected=4) == "1 as edited 0"
    assert sorted(installation.rglob("*")) == before


def test_nothing_is_compiled_without_cores_to_spare(installation):
    assert imported(installation, cores=2, expected=0) == "1 as edited 1"


def test_an_installation_with_bytecode_keeps_using_it(installation):
    compileall.compile_dir(installation, quiet=2)
    assert imported(installation, cores=4, expected=0) == "1 as edited 0"


def test_a_script_in_a_new_interpreter_uses_the_bytecode_of_the_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    call = {"source": "import sys; sys.exit(sys.pycache_prefix)", "inputs": b"", "alone": True}
    with mock.patch.dict(os.environ):
        assert run_script(call, Host("cpu"))["errors"].strip() == str(tmp_path)
