"""Modes as a user meets them. mutants/faults/modes.py plants a fault in each."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import torch

from gpucts.devices import Device
from gpucts.diagnosis.evidence import opinions
from gpucts.engine.results import Failure
from gpucts.host import Host
from gpucts.repro import codec, reproducer
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases import layouts
from gpucts_cases.igamma.subsystem import IGAMMA
from gpucts_cases.kits import modes
from gpucts_cases.kits.elementwise import generate
from gpucts_cases.kits.worker import compilers, tracing
from gpucts_cases.kits.worker import modes as in_worker
from gpucts_cases.kits.worker.programs import Program
from gpucts_cases.segment_reduce.generate import valid
from gpucts_cases.segment_reduce.subsystem import REDUCTION
from gpucts_cases.tensors import Placed
from gpucts_reference.formats import FORMATS
from gpucts_reference.igamma import curvature

ROOT = Path(__file__).parents[3]
TOOLS = dict.fromkeys(["Dynamo", "a C++ compiler", "a C compiler", "Triton"], True)
CALL = {"reduce": "sum", "dtype": "float32", "data": np.ones(2, np.float32), "lengths": np.array([2])}
RIGHT = {"output": np.array([2.0]), "results": 1, "side effects": [], "backend": "cuda"}


def lacking(backend, torch="2.13.0", **missing):
    return modes.unsupported_modes(Device(backend, environment={"torch": torch}), TOOLS | missing)


def test_a_mode_skips_for_what_the_host_lacks():
    assert set(lacking("cpu")) == {"graph", "reduce_overhead"}
    assert "C++ compiler" in lacking("cpu", **{"a C++ compiler": False})["inductor"]
    assert "from torch" in lacking("cpu", "2.1.0")["export"]
    assert "DISABLE" in lacking("cpu", Dynamo=False)["aot_eager"]
    assert set(lacking("cuda", Triton=False)) == {"inductor", "inductor_dynamic", "reduce_overhead"}


@pytest.mark.parametrize(
    ("seen", "quantities", "passes"),
    [
        ({}, [], True),
        ({"output": np.array([4.0])}, ["output"], True),
        ({"refusal": "pass unsafe=True"}, [], False),
        ({"refusal": "operation not permitted when stream is capturing"}, ["capture"], False),
        ({"graph skipped": True}, [], False),
    ],
)
def test_only_a_replay_lets_a_capture_pass(seen, quantities, passes):
    REDUCTION.judge(CALL | {"mode": "graph"}, RIGHT | seen, verdict := Verdict())
    assert [mismatch.quantity for mismatch in verdict.mismatches] == quantities
    assert bool(verdict.tally.results) == passes


def test_a_failure_says_that_eager_is_right_and_leaves_no_cache(tmp_path):
    (tmp_path / "tmp").mkdir()
    paths = [str(ROOT / "mutants/site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    planted = {"GPUCTS_FAULT": f"{ROOT}/mutants/faults/modes.py:compiled_backward_halves_the_gradient"}
    planted |= {
        "PYTHONPATH": os.pathsep.join(paths),
        "TMPDIR": str(tmp_path / "tmp"),
        "HOME": str(tmp_path / "tmp"),
    }
    command = [sys.executable, "-m", "gpucts", "run", "--device=cpu", "--shrink-timeout=0"]
    command += ["-k", "igamma.mode.aot_eager"]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | planted, capture_output=True, text=True)
    assert run.returncode == 1, run.stdout
    (case,) = json.loads((tmp_path / "reports/run-cpu.json").read_text())["cases"]
    assert "mode aot_eager" in case["message"]
    assert "a plain eager call is right" in case["message"]
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize(("a", "x"), [(0.01, 0.3), (0.5, 2), (2.5, 0.01), (17, 30), (29, 3)])
def test_igammas_second_derivatives_match_mpmath(a, x):
    def density(a, x):
        return x ** (a - 1) * mpmath.exp(-x) / mpmath.gamma(a)

    point = np.array([[a], [x]], np.longdouble)
    with mpmath.workdps(40):
        for ours, orders in (curvature.in_a, (1, 0)), (curvature.in_x, (0, 1)):
            right = float(mpmath.diff(density, (mpmath.mpf(a), mpmath.mpf(x)), orders))
            assert float(ours(*point)[0]) == pytest.approx(right, rel=2e-15, abs=0)


@pytest.mark.parametrize(("in_eager", "words"), [("grad", "wrong too"), ("output", "wrong only in output")])
def test_another_defect_of_the_same_input_does_not_count_for_eager(in_eager, words):
    def wrong(quantity):
        return Failure(CALL | {"mode": "aot_eager"}, "wrong", [Mismatch(quantity, "")])

    tester = SimpleNamespace(attempt=lambda checked, call: SimpleNamespace(failure=wrong(in_eager)))
    assert opinions(REDUCTION, wrong("grad"), tester, None) == [f"a plain eager call is {words}"]


@pytest.mark.parametrize(("mode", "retired"), [("reduce_overhead", True), ("inductor", False)])
def test_a_worker_does_not_outlive_a_compiled_capture_that_failed(monkeypatch, mode, retired):
    monkeypatch.setattr(in_worker, "cause_in_host", lambda *_: None)
    monkeypatch.setitem(in_worker._RUNNERS, mode, lambda program, call, seen: program.run())
    with pytest.raises(ZeroDivisionError):
        in_worker.run_in_mode(SimpleNamespace(run=lambda: 1 / 0), {"mode": mode}, host := Host("cpu"), {})
    assert host.retired == retired


@pytest.mark.parametrize(("empty_programs", "searches"), [(0, 1), (3, 4), (99, 13)])
def test_a_case_tries_more_programs_only_while_it_has_checked_nothing(empty_programs, searches):
    class Counting(SimpleNamespace):
        def __call__(self, checked, source=None, examples=None, fixed=()):
            self.searches += source is not None
            self.has_too_little = self.searches <= empty_programs

    check = Counting(seed=0, profile="smoke", needs=lambda mode: None, searches=0, device=Device("cpu"))
    modes.search(check, None, "dynamic", None, lambda mode: [])
    assert check.searches == searches


@pytest.mark.parametrize("kind", layouts.KINDS)
def test_the_checked_input_runs_the_graph_that_other_values_have_warmed_up(monkeypatch, kind):
    runs = []

    def backend(graph, examples, mode):
        return lambda one: runs.append((graph, one.storage_offset(), one.clone())) or graph(one)

    monkeypatch.setattr(os, "environ", {**os.environ})
    monkeypatch.setitem(tracing.COMPILE_OPTIONS["reduce_overhead"], "backend", backend)
    layout = layouts.make((3, 1, 4), [kind], np.random.default_rng(0))
    tensor = Placed(torch.ones(3, 1, 4), layout, "cpu").tensor
    program = Program(kind, torch.neg, [tensor], None, [], None)
    tracing.as_compiled(program, {"mode": "reduce_overhead"}, {})
    graphs, offsets, values = zip(*runs, strict=True)
    assert len({*graphs}) == len({*offsets}) == 1
    assert [one.unique().item() for one in values] == [2, 2, 1]


def run_with(tmp_path, fault, selection):
    """The outcomes of a red run on the CPU, with one of mutants/faults/modes.py planted."""
    paths = os.pathsep.join([str(ROOT / "mutants/site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"GPUCTS_FAULT": f"{ROOT}/mutants/faults/modes.py:{fault}", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "gpucts", "run", "--device=cpu", "--shrink-timeout=0", "-k", selection]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True)
    assert run.returncode == 1, run.stdout
    cases = json.loads((tmp_path / "reports/run-cpu.json").read_text())["cases"]
    return {case["id"]: case["outcome"] for case in cases}


def test_a_mode_that_is_broken_for_every_function_fails(tmp_path):
    selection = "igamma.mode.aot_eager or igamma.mode.vmap"
    assert {*run_with(tmp_path, "compile_and_vmap_always_raise", selection).values()} == {"failed"}


def test_a_lost_meta_kernel_fails(tmp_path):
    assert [*run_with(tmp_path, "meta_kernels_are_lost", "mode.meta").values()] == ["failed"] * 2


def test_lost_copy_on_write_is_one_error(tmp_path):
    assert run_with(tmp_path, "copy_on_write_is_lost", "igamma.special_pairs.float32") == {
        "igamma.special_pairs.float32": "passed",
        "run.missing.igamma.copy-on-write": "error",
    }


def test_only_a_lack_of_the_host_explains_a_compiler_that_raises(monkeypatch):
    monkeypatch.setenv("CXX", "true")
    assert compilers.cause_in_host(RuntimeError("INTERNAL ASSERT"), Host("cpu"), True, False) is None
    monkeypatch.setenv("CXX", "false")
    assert "false cannot compile" in compilers.cause_in_host(RuntimeError(), Host("cpu"), True, False)
    assert compilers.cause_in_host(RuntimeError(), Host("cpu"), False, False) is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    assert "8.0 for bfloat16" in compilers.cause_in_host(RuntimeError(), Host("cuda"), True, True)


@pytest.mark.parametrize("name", [name for name, mode in modes.MODES.items() if mode.programs[0]])
def test_each_mode_of_smoke_meets_every_discrete_choice(name):
    mode = modes.MODES[name]
    assert mode.runs_every_choice
    reductions = [*valid.every_choice(mode)]
    for call in reductions:
        reproducer.read_call(REDUCTION, codec.encode(call | {"mode": name}))
    assert len({(call["reduce"], "offsets" in call) for call in reductions}) == 10
    assert {call["dtype"] for call in reductions} == {*FORMATS}
    if mode.backward is not False:
        assert len({call["reduce"] for call in reductions if "upstream" in call}) == 5
    gammas = [*generate.every_choice(IGAMMA, [*FORMATS], mode)]
    assert len({(*call["functions"], call["dtype"]) for call in gammas}) == 8
    assert len({call["form"] for call in gammas}) == (8 if mode.takes_out else 4)


def test_smoke_finds_one_reduction_that_is_wrong_when_compiled(tmp_path):
    case = "segment_reduce.mode.aot_eager"
    assert run_with(tmp_path, "compiled_prod_by_lengths_is_wrong", case) == {case: "failed"}
