"""The stand-in answers as a card did. docs/platforms.md says how to take the samples again."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from sample import sample_of

from gpucts.known import entries

HERE = Path(__file__).parent


def runs_kernels(case):
    workloads = {f"allocator.known.{e.id}" for e in entries.load_all([]) if e.witness_property == "workload"}
    return case in workloads or any(word in case for word in ("kernel", "workloads", "graph_trees"))


def test_the_probe_gets_the_cards_answers(python):
    probe = subprocess.run([python, HERE / "probe.py"], stdout=subprocess.PIPE, check=True)
    assert json.loads(probe.stdout) == json.loads((HERE / "card/probe.json").read_text())


def test_the_suite_has_the_cards_outcomes_known_defects_and_recorded_behaviour(python):
    card = json.loads((HERE / "card/run.json").read_text())
    release = Path(os.environ["GPUCTS_CUDA_BUILD"]).name
    if not card["environment"]["torch"].startswith(release):
        pytest.skip(f"the card ran torch {card['environment']['torch']}")
    here = sample_of(HERE.parents[1] / f"reports/cuda-{release}/run-cuda-0.json")["cases"]
    # What the card's host skipped, for want of a second card or a permission, says nothing.
    expected = {
        case: {"outcome": "skipped"} if runs_kernels(case) else result
        for case, result in card["cases"].items()
        if result["outcome"] != "skipped"
    }
    assert {case: here.get(case) for case in expected} == expected
