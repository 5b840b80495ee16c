"""What allocator and ipc do for ROCm alone, with a CUDA build of torch that is forwarded to HIP."""

import os
import subprocess
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from gpucts.engine import tester as testers
from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.known import entries
from gpucts_cases.allocator import subsystem as allocator
from gpucts_cases.ipc import saved as ipc_saved
from gpucts_cases.ipc import subsystem as ipc
from gpucts_cases.ipc.steps.processes import Kill
from gpucts_cases.ipc.steps.tensors import Add
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data

ROOT = Path(__file__).parents[2]
REFUSING = """
import ctypes, os, sys, torch
from gpucts_cases.allocator.worker.fault_injector import FaultInjector
from gpucts_cases.driver import Driver
torch.cuda.synchronize()
hip = ctypes.CDLL(sys.argv[1])
injector = FaultInjector(["cudaMalloc"], Driver("rocm", sys.argv[1]), sys.argv[1])
for error in 2, 1:
    injector.fail("cudaMalloc", error=error)
    with injector.armed():
        status = ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 8)
    print(status, hip.hipGetLastError(), flush=True)
os._exit(0)
"""
DESTRUCTOR_OF_A_ROCM_BUILD = """
import os
def destroy(graph):
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        {}
torch.cuda.CUDAGraph.__del__ = destroy
"""


@pytest.fixture
def tester_of(bridged, tmp_path, monkeypatch):
    with ExitStack() as stack:

        def tester_of(subsystem, fault="pass"):
            body = textwrap.indent(fault, "    ")
            (tmp_path / "fault.py").write_text(f"from planting import *\n@fault()\ndef it(torch):\n{body}")
            monkeypatch.setenv("GPUCTS_FAULT", f"{tmp_path}/fault.py:it")
            monkeypatch.setenv("PYTHONPATH", f"{ROOT}/mutants/site")
            workers, requests = (
                stack.enter_context(closing(Workers(python=str(bridged)))),
                [Request.parse("rocm:0")],
            )
            (device,) = take_inventory(workers, requests, None).select(requests)
            return testers.Tester(workers, device, subsystem, entries.load_all([]), 60)

        yield tester_of


def test_a_refusal_sets_hips_last_error(bridged, runtime):
    paths = {"PYTHONPATH": f"{ROOT}/harness:{ROOT}/cases:{ROOT}/reference"}
    run = subprocess.run(
        [bridged, "-B", "-c", REFUSING, runtime], env=os.environ | paths, capture_output=True, text=True
    )
    assert run.stdout.splitlines() == ["2 2", "1 1"], run.stderr


@pytest.mark.parametrize(
    ("on_error", "shown"),
    [("pass", "graph-destructor-ruins-captures"), ("os.abort()", "graph-destructor-aborts")],
)
def test_the_graph_destructor_of_a_rocm_build_is_known_and_reddens_no_witness(tester_of, on_error, shown):
    tester = tester_of(allocator.SUBSYSTEM, DESTRUCTOR_OF_A_ROCM_BUILD.format(on_error))
    defects = {defect.id: defect for defect in tester.known}
    assert shown in tester.reproducers.result(defects[shown]).tally.excused
    assert tester.reproducers.is_present(defects["graph-destructor-ruins-captures"])
    for name in "abandoned-capture-goes-on", "graph-destructor-aborts", "graph-destructor-ruins-captures":
        assert not tester.reproducers.result(defects[name]).failure, name


def test_a_killed_process_leaves_no_file_of_a_shared_event(tester_of):
    tester, before = tester_of(ipc.SUBSYSTEM), {*Path("/dev/shm").glob("hip_*")}
    steps = [ipc_saved.allocate(0, 1, 8), ipc_saved.share(0, 1, to=2), Add(tensor=0, waiter=2)]
    steps = to_data([*steps, Kill(process=1), Kill(process=2)])
    assert not tester.attempt(ipc.SEQUENCE, {"settings": MODES["classic"], "steps": steps}).failure
    left = {*Path("/dev/shm").glob("hip_*")} - before
    assert [path for path in left if not Path("/proc", path.name.split("_")[1]).exists()] == []
