"""A failure's script fails with the planted fault that caused it, and passes without."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucts.host import Host
from gpucts.listing import Listing
from gpucts.verdict import Mismatch
from gpucts_cases.vmm.generate import scenarios
from gpucts_cases.vmm.script import write_program
from gpucts_cases.vmm.worker import spare
from gpucts_cases.vmm.worker.programs import run_sequence
from gpucts_reference.vmm.problems import WrongDataRead

ROOT = Path(__file__).resolve().parents[3]
PATHS = os.pathsep.join(str(ROOT / folder) for folder in ("mutants/site", "harness", "reference", "cases"))
STAND_IN = "open_stand_in = functools.cache(LinuxStandIn)"
# A script holds its own copy of the stand-in, which a planted fault does not reach.
PLANTED_STAND_IN = "from gpucts_cases.vmm.worker.linux import DriverError, open_stand_in"


def python(*words, **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("fault", "case", "error"),
    [
        ("unmap_one_chunk_off", "ranges", "AssertionError"),
        ("access_refused_among_unequal_sizes", "ranges", "invalid value"),
        ("refusal_changes_access", "misuse.access_over_hole", "AssertionError"),
        ("access_recorded_but_not_enforced", "enforced.copy.write.no_access", "it succeeded"),
        ("fd_leaked", "process_leaks.sharing", "AssertionError"),
    ],
)
def test_a_script_fails_only_with_the_fault(tmp_path, fault, case, error):
    planted = {"PYTHONPATH": PATHS, "GPUCTS_FAULT": f"{ROOT}/mutants/faults/vmm.py:{fault}"}
    options = ["--device=cpu", "-k", f"vmm.{case}", f"--report-dir={tmp_path}", "--shrink-timeout=1", "-n0"]
    assert python("-m", "gpucts", "run", *options, **planted).returncode == 1
    script = tmp_path / f"failures/cpu/vmm.{case}.py"
    sound = python("-I", "-S", script)
    assert sound.returncode == 0, sound.stderr
    script.write_text(script.read_text().replace(STAND_IN, PLANTED_STAND_IN))
    faulty = python(script, **planted)
    assert (faulty.returncode, error in faulty.stderr) == (1, True), faulty.stderr


def test_names_stay_text_in_both_processes_and_on_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(spare, "_spares", [])
    stored = json.dumps(scenarios.call_of(scenarios.on_another_thread, scenarios.shared_both_ways))
    for name in "r0", "r1", "h2", "f3", "f4", "h5":
        assert f'"{name}"' in stored
        stored = stored.replace(f'"{name}"', json.dumps(f"{name}'''\"\\n\n) # {{}}"))
    call, host = json.loads(stored), Host("cpu")
    last_read = call["steps"][-1]
    for expected, status in (4, 0), (5, 1):
        problem = WrongDataRead(process=last_read.get("process", 0), index=0, got=0, expected=expected)
        mismatch = Mismatch("pattern", "", ("steps", len(call["steps"]) - 1), problem=problem)
        listing = Listing(call, mismatch, "wrong", None, host, dict)
        listing.run_again = lambda more: run_sequence(call | more, host)
        write_program(listing)
        (tmp_path / "script.py").write_text(listing.source("", 60))
        run = python("-I", "-S", tmp_path / "script.py")
        assert (run.returncode, "AssertionError" in run.stderr) == (status, bool(status)), run.stderr
