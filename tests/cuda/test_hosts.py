"""Cards that are small, shared or unfit, as the stand-in poses them. None of these hosts is a real one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FEW = ["-k", "vmm.two_processes or vmm.misuse.unmap or allocator.growth.classic.plain or ipc.steps.classic"]


@pytest.fixture
def run(python, tmp_path):
    cards = os.memfd_create("cards")

    def run(*options, status, beside=(), fault=None, **settings):
        environment = os.environ | {f"GPUCTS_STAND_IN_{key.upper()}": str(settings[key]) for key in settings}
        environment["GPUCTS_STAND_IN_FILE"] = f"/proc/{os.getpid()}/fd/{cards}"
        if fault:
            (tmp_path / "fault.py").write_text(
                f"from planting import fault\n@fault()\ndef it(torch):\n {fault}"
            )
            environment["GPUCTS_FAULT"] = f"{tmp_path / 'fault.py'}:it"
            environment["PYTHONPATH"] = os.pathsep.join([f"{ROOT}/mutants/site", os.getenv("PYTHONPATH", "")])
        command = [sys.executable, ROOT / "scripts/tenant.py", *beside, "--"] if beside else []
        command += [sys.executable, "-m", "gpucts", "run", f"--python={python}", "--device=cuda:0", *options]
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ended.returncode == status, ended.stdout + ended.stderr
        record = json.loads((tmp_path / "reports/run-cuda-0.json").read_text())
        return {case["id"]: case for case in record["cases"]}, ended.stdout

    yield run
    os.close(cards)


def outcomes(cases):
    return {case["outcome"] for case in cases.values()}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host": "exclusive"}, "exclusive-process mode"),
        ({"host": "no-kernels"}, "no kernels for this GPU"),
        ({"mib": 400}, "no room for a context"),
    ],
)
def test_an_unfit_card_is_one_error(run, settings, cause):
    cases, _ = run("--call-timeout=1", status=4, **settings)
    assert list(cases) == ["run.started"]
    assert cause in cases["run.started"]["message"]


def test_a_small_card_gets_fewer_cases_at_a_time_and_judges_them_all(run):
    cases, output = run(*FEW, "-n8", status=0, mib=5120)
    assert "-n 8 is lowered to 2" in output
    assert outcomes(cases) == {"passed"}


def test_a_tenant_that_takes_all_memory_now_and_then_fails_nothing(run):
    cases, _ = run(*FEW, "-n2", status=0, beside=["--leave=0", "--cycle=1"])
    assert "passed" in outcomes(cases) <= {"passed", "skipped"}


def test_running_out_of_memory_on_an_empty_card_is_a_failure(run):
    fault = (
        "def empty(*a, **k): raise RuntimeError('CUDA out of memory')\n torch.cuda.memory_reserved = empty"
    )
    cases, _ = run("-k", "allocator.growth.classic.plain", "--shrink-timeout=0", status=1, fault=fault)
    assert outcomes(cases) == {"failed"}


def test_a_shared_gpu_is_faulted_only_when_asked_and_enforcement_is_still_checked_by_copies(run):
    cases, _ = run("-k", "vmm.enforced.copy.write or vmm.misuse.unmap", status=0, host="mps")
    skipped = [name for name, case in cases.items() if "--allow-gpu-faults" in case["message"]]
    assert skipped == ["vmm.misuse.unmap_half", "vmm.misuse.unmap_hole"]
    assert [case["outcome"] for case in cases.values()].count("passed") == 3
    cases, _ = run("-k", "vmm.misuse.unmap", "--allow-gpu-faults", status=0, host="mps")
    assert outcomes(cases) == {"passed"}


def test_a_workaround_that_meets_the_defect_of_a_mig_slice_neither_passes_nor_fails(run):
    cases, output = run("-k", "failed-resize-keeps-new-shape", "-n0", status=0, host="mig")
    (case,) = cases.values()
    assert (case["outcome"], case.get("workaround_passed", False)) == ("known", False)
    assert "the workaround's call: it runs into known defect out-of-memory-asserts" in output


def test_a_required_feature_is_not_met_by_another(run):
    required = ["--require=ipc", "--require=ipc:classic", "--require=ipc:expandable"]
    cases, _ = run("-k", "ipc.steps.classic", *required, status=1)
    assert [name for name in cases if name.startswith("run.")] == ["run.required.ipc.expandable"]


def test_a_stream_that_a_call_leaves_current_never_meets_the_next(site, python):
    leaving = "assert not torch.cuda.current_stream().stream_id; torch.cuda.set_stream(torch.cuda.Stream())"
    site.edit("device.py", "    return {", f"    {leaving}\n    return {{")
    site.edit("device.py", ".to(host.torch_device)", "")
    site.gpucts("run", f"--python={python}", "--device=cuda:0", "-k", "float32", status=0)
