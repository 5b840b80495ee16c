"""Each option and public memory function of the newest torch is used by a case, or listed as left out."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from packaging.version import Version

import gpucts_cases.allocator
from gpucts_cases.allocator.generate.options import VALUES
from gpucts_cases.allocator.steps.process import Reset
from gpucts_reference.allocator.model import Model

ROOT = Path(__file__).parents[2]
# torch has no list of its options, so each word in its two libraries is tried.
INVENTORY = r"""
import json, pathlib, re, torch
libraries = [pathlib.Path(torch.__file__).parent / "lib" / name for name in ("libc10.so", "libc10_cuda.so")]
words = {word.decode() for path in libraries for word in re.findall(rb"[a-z0-9_]{6,}", path.read_bytes())}
def is_option(word):
    try:
        torch._C._accelerator_setAllocatorSettings(f"{word}:?")
    except Exception as error:
        return "Unrecognized" not in str(error)
    return True
functions = {*torch.cuda.memory.__all__, *torch.accelerator.memory.__all__}
print(json.dumps({"options": sorted(filter(is_option, words)), "functions": sorted(functions)}))
"""


@pytest.fixture(scope="module")
def inventory(python):
    builds = [path for path in Path(python).parents[3].iterdir() if (path / "installed").exists()]
    newest = max(builds, key=lambda path: Version(path.name))
    done = subprocess.run([newest / "env/bin/python", "-c", INVENTORY], capture_output=True, check=True)
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def left_out():
    table = (ROOT / "docs/memory.md").read_text().partition("| Left out | Why |")[2].partition("\n\n")[0]
    return {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def test_every_option_is_set_or_left_out(inventory, left_out):
    assert set(inventory["options"]) >= VALUES.keys()
    assert set(inventory["options"]) - VALUES.keys() - left_out <= {"backend", "expandable_segments"}


def test_every_function_is_called_or_left_out(inventory, left_out):
    package = Path(gpucts_cases.allocator.__file__).parent
    source = "".join(
        path.read_text() for part in ("steps", "worker") for path in (package / part).rglob("*.py")
    )
    for statistics in "peak", "accumulated", "peak_host", "accumulated_host":  # whose names are put together
        source += "".join(Reset(statistics=statistics).code(Model()))
    names = set(inventory["functions"])
    assert {name for name in names - left_out if not re.search(rf'[."]{name}\b', source)} == set()
