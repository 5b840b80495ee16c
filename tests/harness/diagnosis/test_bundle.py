"""Modules embedded in a script behave as they did in the worker."""

import subprocess
import sys

import pytest

from gpucts.diagnosis import bundle

MODULES = {
    "made_up/__init__.py": "",
    "made_up/unused.py": "import numpy",
    "made_up/late.py": "VALUE = 3",
    "made_up/worker/a.py": "NAME = '''a\\n\\\\'''  # Γ",  # the folder has no __init__.py
    "made_up/worker/b.py": """
import inspect
from . import a

NAME = "b\\t"

def child(connection, host):
    connection.send((a.NAME, NAME, host.backend))

def run(host):
    from made_up.late import VALUE
    return host.spawn(child).connection.recv(), VALUE, inspect.getsource(child).split("(")[0]

def fail():
    raise RuntimeError("planted")
""",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def run(line):
        source = bundle.bundle(["gpucts.host", "made_up.worker.b"])
        source += "from gpucts.host import Host\nfrom made_up.worker import b\n"
        (tmp_path / "script.py").write_text(f"{source}if __name__ == '__main__':\n {line}", encoding="utf-8")
        command = [sys.executable, "-I", "-S", tmp_path / "script.py"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


def test_modules_keep_their_own_names_also_in_a_second_process(run):
    result = run("print(b.run(Host('cpu')))")
    assert result.stdout.strip() == repr((("a\n\\", "b\t", "cpu"), 3, "def child")), result.stderr
    assert "made_up.unused" not in bundle.sources(["made_up.worker.b"])


def test_a_traceback_names_the_module_and_its_line(run):
    assert 'made_up.worker.b.py", line 15, in fail' in run("b.fail()").stderr
