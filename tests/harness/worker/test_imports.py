"""Whatever is under a worker/ runs beside the user's torch, in an environment that may hold nothing else."""

import ast
import sys
from pathlib import Path

import pytest

from gpucts.diagnosis import bundle
from gpucts.registry import subsystem_named, subsystem_names
from gpucts.workers import locate

ROOT = Path(__file__).parents[3]
ROOTS = [ROOT / "harness", ROOT / "reference", ROOT / "cases"]
SOURCES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root in ROOTS
    for path in root.rglob("*.py")
}
# What Python runs on the way to a worker/ folder, and the public modules that calls see.
ON_THE_WAY = {"gpucts.host", "gpucts_cases.driver", "gpucts_cases.tensors"}
ON_THE_WAY |= {name for name in SOURCES if any(o.startswith(f"{name}.") and ".worker" in o for o in SOURCES)}
IN_WORKERS = ON_THE_WAY | {name for name in SOURCES if "worker" in name.split(".")}
# Worker code may also import steps and parts of the reference, which must then obey the same rule.
IN_WORKERS |= {
    name for name in bundle.sources(IN_WORKERS) if {"gpucts_reference", "steps"} & {*name.split(".")}
}


def forbidden_imports(source):
    names = set()
    for node in ast.walk(ast.parse(source, feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module} | (
                {f"{node.module}.{alias.name}" for alias in node.names} & SOURCES.keys()
            )
    outside = {*sys.stdlib_module_names, "torch"} - {"tomllib"}
    return {name for name in names - IN_WORKERS if name.split(".")[0] not in outside}


@pytest.mark.parametrize("module", sorted(IN_WORKERS))
def test_worker_code_imports_only_the_standard_library_torch_and_itself(module):
    source = SOURCES[module].read_text()
    assert forbidden_imports(source) == set()
    assert not any(use in source for use in (".numpy()", "from_numpy", "os.memfd_create", "os.pidfd_open"))


def test_the_rule_sees_a_stray_import():
    source = "import os, torch.cuda\nfrom gpucts import verdict, host\ndef f():\n import numpy"
    assert forbidden_imports(source) == {"numpy", "gpucts.verdict"}


@pytest.mark.parametrize("name", subsystem_names())
def test_every_call_runs_worker_code(name):
    assert {locate(checked.run)[0] for checked in subsystem_named(name).properties} <= IN_WORKERS
