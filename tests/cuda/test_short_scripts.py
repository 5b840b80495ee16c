"""Short scripts for memory, and the plumbing of the graph mode, on the stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

from gpucts.host import Host
from gpucts.listing import Listing
from gpucts.verdict import Mismatch
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.script import write_program
from gpucts_cases.vmm.worker.programs import run_sequence
from gpucts_reference.vmm.problems import WrongContents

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


def test_a_vmm_script_with_two_processes_passes_on_a_sound_driver_and_fails_on_a_wrong_import(
    python, tmp_path
):
    """The second process imports what the first has written."""
    s = Builder()
    own = s.reserve(2)
    fd, other = (s.export(s.filled(own, at, shareable=True)) for at in range(2))
    s.attach(theirs := s.reserve(2, process=1), 0, s.import_(s.send(fd)))
    s.expect_access_denied(theirs, 1, "write")
    s.read(theirs, 0)
    call, host = s.call(), Host("cuda", library="libcuda.so.1")
    problem = WrongContents(process=1, reservation=theirs, at=0, got=2, expected=1)
    mismatch = Mismatch("pattern", "", ("steps", len(s.steps) - 1), problem=problem)
    listing = Listing(call, mismatch, "wrong", None, host, dict)
    listing.run_again = lambda more: run_sequence(call | more, host)
    write_program(listing)
    right = listing.source("", 60)
    assert "import torch" not in right
    for source, status in (right, 0), (right.replace(f"Fd(fds[{fd!r}])", f"Fd(fds[{other!r}])"), 1):
        (tmp_path / "script.py").write_text(source)
        run = subprocess.run(
            [sys.executable, "-I", "-S", tmp_path / "script.py"], capture_output=True, text=True, timeout=120
        )
        assert (run.returncode, "AssertionError" in run.stderr) == (status, bool(status)), run.stderr
