import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from hypothesis import settings
from junit_shape import JUnitSchema

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"

collect_ignore = ["stored"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_junit():
    if not (SHARED / "junit").is_dir():
        pytest.skip("other producers' JUnit samples are not beside this checkout")
    return SHARED / "junit"


@pytest.fixture(scope="session")
def junit_schema():
    xsd = SHARED / "junit/junit-10.xsd"
    return JUnitSchema(xsd if xsd.exists() else None)


class Site:
    """A folder where gpucts runs as a real process, with stored/hypot as its only subsystem."""

    def __init__(self, folder):
        self.folder = folder
        self.reports = folder / "reports"
        self.cases = folder / "cases/gpucts_cases"
        shutil.copytree(
            ROOT / "reference", folder / "reference", ignore=shutil.ignore_patterns("__pycache__")
        )
        self.write("cases/gpucts_cases/__init__.py", "")
        shutil.copytree(ROOT / "tests/stored/hypot", folder, dirs_exist_ok=True)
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
        one_process = (
            [] if any(str(option).startswith(("--tx", "no:xdist")) for option in options) else ["-n0"]
        )
        return self.gpucts("run", "--device=cpu", *one_process, *options, status=status)

    def ample_seconds(self, *options):
        """For a limit that a whole smoke run must meet, however slow this machine is today."""
        began = time.monotonic()
        self.run(*options, status=0)
        return 8 + round(3 * (time.monotonic() - began))

    def edit(self, path, old, new):
        file = self.cases / "hypot" / path
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def record(self, name="cpu", folder=""):
        return json.loads((self.reports / folder / f"run-{name}.json").read_text())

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
