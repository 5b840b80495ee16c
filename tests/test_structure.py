"""Promises about the suite as a whole."""

import ast
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gpucts.diagnosis import bundle
from gpucts.registry import subsystem_named, subsystem_names
from gpucts.session import caseid, scheduling
from gpucts.workers import locate

ROOT = Path(__file__).parents[1]
SUBSYSTEMS = ["allocator", "igamma", "ipc", "segment_reduce", "toolchain", "vmm"]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]


def collect(*options):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "--device=cpu", *options]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    return [caseid.from_node_id(line) for line in lines if "::" in line]


@pytest.fixture(scope="module")
def everything():
    return collect()


def test_the_subsystem_names_partition_the_suite(everything):
    assert list(subsystem_names()) == SUBSYSTEMS
    assert None not in everything
    assert {case.subsystem for case in everything} == {*SUBSYSTEMS}
    for names in SUBSYSTEMS[::2], SUBSYSTEMS[1::2], SUBSYSTEMS[:3]:
        assert collect("-k", " or ".join(names)) == [case for case in everything if case.subsystem in names]


def test_no_released_case_has_lost_its_id(everything):
    released = json.loads((ROOT / "tests/stored/names.json").read_text())["cases"].split()
    assert set(released) - {case.case for case in everything} == set()


def test_ids_differ_by_more_than_case_and_punctuation(everything):
    bare = Counter("".join(filter(str.isalnum, case.case.lower())) for case in everything)
    assert [name for name, count in bare.items() if count > 1] == []


@pytest.mark.parametrize("profile", ["smoke", "nightly"])
@pytest.mark.parametrize("device", ["cpu", "cuda-0"])
def test_shards_get_about_equal_work(everything, profile, device):
    cases = [case._replace(device=device) for case in everything]
    seconds = scheduling.longest_first(cases, profile)
    loads = [sum(seconds[case] for case in scheduling.shard(cases, profile, n, 4)) for n in (1, 2, 3, 4)]
    assert max(loads) < 1.1 * min(loads)


def test_the_reference_needs_only_numpy():
    names = {name for path in (ROOT / "reference").rglob("*.py") for name in imported(path.read_text())}
    assert names - sys.stdlib_module_names == {"numpy", "gpucts_reference"}


def test_collecting_the_cases_imports_no_torch():
    program = (
        "import pytest, sys; sys.modules['torch'] = None; sys.exit(pytest.main(['--co', '--device=cpu']))"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(
    "module",
    sorted({locate(p.run)[0] for name in subsystem_names() for p in subsystem_named(name).properties}),
)
def test_each_full_script_needs_only_torch(module):
    sources = bundle.sources(["gpucts.host", module])
    needed = {name for source in sources.values() for name in imported(source)}
    assert module in sources
    assert needed - sys.stdlib_module_names - sources.keys() <= {"torch"}


def test_a_wheel_runs_from_any_folder_with_the_same_ids(everything, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={tmp_path}", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    target = tmp_path / "ipc-and-vmm"  # a folder's name must not become a keyword of -k
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", f"--target={target}", wheel]
    subprocess.run(install, check=True, capture_output=True)
    assert "Requires-Dist: torch" not in next(target.glob("*.dist-info/METADATA")).read_text()
    command = [sys.executable, target / "bin/gpucts", "run", "--device=cpu", "-v", "-k", "vmm.misuse or ipc"]
    run = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": target}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"rootdir: {target}" in run.stdout
    record = json.loads((tmp_path / "reports/run-cpu.json").read_text())
    assert {case["id"] for case in record["cases"]} == {
        c.case for c in everything if c.case.startswith(("ipc.", "vmm.misuse"))
    }
