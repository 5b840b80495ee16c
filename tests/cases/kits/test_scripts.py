"""The short scripts of the operators. `make mutants` says which kind each planted fault gets."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.engine.tester import Tester
from gpucts.listing import Listing, comment
from gpucts.verdict import Verdict
from gpucts_cases.igamma.subsystem import IGAMMA
from gpucts_cases.igamma.subsystem import SUBSYSTEM as ELEMENTWISE
from gpucts_cases.kits import modes
from gpucts_cases.kits.elementwise import generate
from gpucts_cases.segment_reduce.subsystem import SUBSYSTEM as SEGMENTS

ROOT = Path(__file__).parents[3]
PATHS = os.pathsep.join([str(ROOT / "mutants/site"), *filter(None, [os.environ.get("PYTHONPATH")])])


def python(folder, *words, **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_every_witness_gets_a_short_script_that_reproduces_it(tmp_path):
    selection = "known and (igamma or segment_reduce)"
    python(tmp_path, "-m", "gpucts", "run", "--device=cpu", "--no-known", "-k", selection)
    cases = json.loads((tmp_path / "reports/run-cpu.json").read_text())["cases"]
    saved = [tmp_path / "reports" / case["reproducer"] for case in cases if case["reproducer"]]
    assert len(saved) > 50
    assert [path.name for path in saved if len(path.with_suffix(".py").read_text().splitlines()) > 30] == []


def test_a_script_with_large_inputs_fails_with_the_fault_and_passes_without(tmp_path):
    planted = {
        "PYTHONPATH": PATHS,
        "GPUCTS_FAULT": f"{ROOT}/mutants/faults/igamma.py:continued_fraction_stops_early",
    }
    options = ["--device=cpu", "--shrink-timeout=0", "-k", "igamma.values.moderate.float64"]
    assert python(tmp_path, "-m", "gpucts", "run", *options, **planted).returncode == 1
    (script,) = tmp_path.glob("reports/failures/cpu/*.py")
    assert len(script.read_text()) < 2000 < script.with_suffix(".bin").stat().st_size
    assert "AssertionError" in python("/", script, **planted).stderr
    assert python("/", "-I", script).returncode == 0


@pytest.fixture(scope="module")
def testers():
    workers, requests = Workers(), [Request.parse("cpu")]
    (device,) = take_inventory(workers, requests, None).select(requests)
    yield [Tester(workers, device, subsystem, [], 60) for subsystem in (ELEMENTWISE, SEGMENTS)]
    workers.close()


@pytest.mark.parametrize(
    "mode", [m for m, about in modes.MODES.items() if about.programs[0] and not about.captures]
)
def test_a_script_in_any_mode_is_short_and_gets_what_the_suite_got(testers, mode):
    """It is written as if the result were wrong, and must then find that it is right."""
    backward = modes.MODES[mode].backward is not False and mode != "changed_input"
    points = generate.at_points(IGAMMA, "float32", [[2, 3], [4, 5]], [[1, 2], [3, 4]]) | {"functions": ["Q"]}
    data = np.arange(8, dtype=np.float32).reshape(4, 2)
    reduction = {
        "reduce": "mean",
        "dtype": "float32",
        "data": data,
        "offsets": np.array([0, 1, 4]),
        "upstream": data[:2],
    }
    for tester, call in zip(testers, (points, reduction), strict=True):
        call = call | {"mode": mode, "variant": 10}
        if modes.MODES[mode].backward is False:
            del call["upstream"]
        checked = tester.subsystem.properties[0]
        seen = tester.workers.run(checked.run, call, tester.host, checked.worker(call), True, 60)
        if mode in modes.WITHOUT_DATA:
            seen["metadata"][1]["traced"]["strides"] = []
        else:
            names = ("dQ/dx", "grad") if backward else ("Q", "output")
            seen |= {name: seen[name] + 1 for name in names if name in seen}
        checked.judge(call, seen, verdict := Verdict())
        ask = lambda call, t=tester, run=checked.run: t.probe(run, call)  # noqa: E731
        checked.script(listing := Listing(call, verdict.mismatches[0], "wrong", seen, tester.host, ask))
        source = listing.source("title", 60)
        assert len(source.splitlines()) <= 30
        assert "assert " in source
        with suppress(SystemExit) if mode == "changed_input" else nullcontext():
            exec(source, {})
        torch.use_deterministic_algorithms(False)


def test_outside_text_stays_a_comment():
    source = f"{comment('a coding: rot13' + chr(10) + 'raise SystemExit' + chr(13) + 'x')}\nran = True\n"
    exec(source.encode(), names := {})
    assert names["ran"]
