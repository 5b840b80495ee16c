import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings
from lxml import etree

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_junit():
    if not (SHARED / "junit").is_dir():
        pytest.skip("the JUnit schema and other producers' samples are not beside this checkout")
    return SHARED / "junit"


@pytest.fixture(scope="session")
def junit_schema(shared_junit):
    return etree.XMLSchema(file=str(shared_junit / "junit-10.xsd"))


class Site:
    """A folder where gpucts runs as a real process, with the manual's example as its only subsystem."""

    def __init__(self, folder):
        self.folder = folder
        self.reports = folder / "reports"
        self.cases = folder / "cases/gpucts_cases"
        shutil.copytree(
            ROOT / "reference", folder / "reference", ignore=shutil.ignore_patterns("__pycache__")
        )
        self.write("cases/gpucts_cases/__init__.py", "")
        page = (ROOT / "docs/adding-an-operator.md").read_text()
        for path, code in re.findall(r"^`(\S+)`\n```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
            self.write(path, code)
        paths = [ROOT / "mutants/site", ROOT / "harness", folder / "reference", folder / "cases"]
        paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "GPUCTS_SITE": str(folder),
        }

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(textwrap.dedent(text))
        return self.folder / path

    def plant(self, body):
        """Replaces torch.hypot. `body` sees x, y and the right `result`, which it may change."""
        source = (
            "import ctypes, os, pathlib, signal, time\nfrom planting import fault\n"
            "@fault()\ndef planted(torch):\n"
            "  real = torch.hypot\n  def broken(x, y):\n    result = real(x, y)\n"
            f"{textwrap.indent(textwrap.dedent(body), '    ')}\n    return result\n  torch.hypot = broken\n"
        )
        self.environment["GPUCTS_FAULT"] = f"{self.write('fault.py', source)}:planted"

    def mend(self):
        del self.environment["GPUCTS_FAULT"]

    def start(self, *words):
        return subprocess.Popen(
            [sys.executable, "-m", "gpucts", *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def gpucts(self, *words, status):
        process = self.start(*words)
        output, _ = process.communicate(timeout=600)
        assert process.returncode == status, output
        return output

    def run(self, *options, status):
        return self.gpucts("run", "--device=cpu", *options, status=status)

    def record(self, name="cpu"):
        return json.loads((self.reports / f"run-{name}.json").read_text())

    def results(self, name="cpu"):
        return {case["id"]: case for case in self.record(name)["cases"]}

    def outcomes(self, name="cpu"):
        return {case: result["outcome"] for case, result in self.results(name).items()}

    def processes(self):
        """The ids of all living processes that descend from a run in this folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if f"GPUCTS_SITE={self.folder}\0".encode() in (process / "environ").read_bytes():
                    found.append(int(process.name))
            except OSError:
                continue
        return found


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
