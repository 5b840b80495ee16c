"""Short scripts for memory, and the plumbing of the graph mode, on the stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucts.host import Host
from gpucts.listing import Listing
from gpucts.verdict import Mismatch
from gpucts_cases.vmm import script

ROOT = Path(__file__).parents[2]
# One for each kind of script. GPUCTS_ALL_WITNESSES=1 takes them all, which needs minutes.
WITNESSES = "max-split-rounding or pool-stops-empty-cache or refused-growth or message-counts"
GRAPH = """
import torch
from gpucts.host import Host
from gpucts_cases.kits.worker.modes import run_in_mode
from gpucts_cases.kits.worker.programs import Program

def run(apply):
    program = Program("", apply, [torch.arange(5).cuda()], None, [], list)
    (result,), seen = run_in_mode(program, {"mode": "graph"}, Host("cuda"), {})
    print(result.tolist(), "stream is capturing" in seen.get("refusal", ""))

run(lambda tensor: tensor.clone())
run(lambda tensor: tensor[: tensor[2].item()].clone())
"""


def test_witnesses_get_short_scripts_that_reproduce_them(python, tmp_path):
    selection = "known" if os.environ.get("GPUCTS_ALL_WITNESSES") else WITNESSES
    command = [sys.executable, "-m", "gpucts", "run", f"--python={python}", "--device=cuda:0", "--no-known"]
    subprocess.run(
        [*command, "-k", f"({selection}) and (allocator or ipc)"], cwd=tmp_path, capture_output=True
    )
    cases = json.loads((tmp_path / "reports/run-cuda-0.json").read_text())["cases"]
    scripts = [(tmp_path / "reports" / c["reproducer"]).with_suffix(".py") for c in cases if c["reproducer"]]
    assert len(scripts) >= 4
    assert [path.name for path in scripts if len(path.read_text().splitlines()) > 300] == []


def test_a_graph_is_replayed_and_a_ruined_capture_is_seen(python):
    paths = {"PYTHONPATH": f"{ROOT}/harness:{ROOT}/cases:{ROOT}/reference"}
    run = subprocess.run([python, "-B", "-c", GRAPH], env=os.environ | paths, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[0, 1, 2, 3, 4] False", "[0, 1] True"], run.stderr


@pytest.mark.parametrize(
    "at", [("ended by",), ("steps", 15, "state", "r", 0, "head"), ("steps", 15, "state", "r", 1, "mapped")]
)
def test_a_vmm_script_with_two_processes_passes_on_a_sound_driver_and_fails_on_a_wrong_import(
    python, tmp_path, at
):
    """The second process imports what the first has written."""
    steps = [
        *(
            {"op": "reserve", "process": p, "reservation": name, "chunks": 2}
            for p, name in enumerate(["own", "r"])
        ),
        *(
            {"op": "create", "process": 0, "handle": name, "chunks": 1, "shareable": True}
            for name in ("h", "other")
        ),
        *mapped(0, "own", "h"),
        {"op": "write", "process": 0, "reservation": "own", "at": 0, "chunks": 1, "pattern": 7, "by": "copy"},
        *({"op": "export", "process": 0, "handle": name, "fd": name} for name in ("h", "other")),
        {"op": "send", "process": 0, "fd": "h", "copy": "\n)"},
        {"op": "import", "process": 1, "fd": "\n)", "handle": "imported"},
        *mapped(1, "r", "imported"),
        {"op": "get_access", "process": 1, "reservation": "r", "at": 0},
        {"op": "trespass", "process": 1, "reservation": "r", "at": 1, "to": "write"},
        {"op": "read", "process": 1, "reservation": "r", "at": 0, "chunks": 1, "by": "copy"},
    ]
    listing = Listing(
        {"least_chunk": 1, "steps": steps}, Mismatch("", "", at), "wrong", None, Host("cuda"), dict
    )
    script.write(listing)
    for source, status in (right := listing.source("", 60), 0), (right.replace("[fd0]", "[fd1]"), 1):
        (tmp_path / "script.py").write_text(source)
        run = subprocess.run(
            [sys.executable, "-I", "-S", tmp_path / "script.py"], capture_output=True, text=True, timeout=120
        )
        assert run.returncode == status, run.stderr


def mapped(process, reservation, handle):
    place = {"process": process, "reservation": reservation, "at": 0, "chunks": 1}
    return {"op": "map", "handle": handle, **place}, {"op": "set_access", "access": "read-write", **place}
