"""gpucts's own ROCm code, under a CUDA build of torch that the bridge forwards to HIP."""

import subprocess
from pathlib import Path

FAULTS = Path(__file__).resolve().parents[2] / "mutants/faults/rocm.py"
CASE = "ipc.steps.expandable"


def test_a_wrong_chunk_offset_fails_and_so_do_its_replay_and_its_script(suite, bridged):
    sound = dict(suite.environment)
    faulty = suite.environment = sound | {
        "GPUCTS_FAULT": f"{FAULTS}:wrong_chunk_offset_under_torch",
        "LD_PRELOAD": f"libfaults.so:{sound['LD_PRELOAD']}",
    }
    options = ["--device=rocm:0", f"--python={bridged}"]
    suite.gpucts("run", *options, "-k", CASE, "-n0", "--shrink-timeout=1", status=1)
    result = suite.results("rocm-0")[CASE]
    assert result["outcome"] == "failed"
    assert "USE_ROCM branches did not run" in result["message"]

    saved = suite.reports / result["reproducer"]
    for suite.environment, status in (faulty, 1), (sound, 0):
        suite.gpucts("replay", saved, *options, status=status)
        script = subprocess.run(
            [bridged, saved.with_suffix(".py")], env=suite.environment, capture_output=True
        )
        assert script.returncode == status, script.stderr.decode()
