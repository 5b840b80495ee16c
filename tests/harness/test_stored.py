"""What users stored with a release must open in every later one. Never edit the files in tests/stored."""

import json
from pathlib import Path

import pytest

from gpucts.known import entries
from gpucts.reports import loading
from gpucts.repro import codec, reproducer

V1 = Path(__file__).parents[1] / "stored/v1"


@pytest.mark.parametrize("path", sorted(V1.glob("*.*.json")), ids=lambda path: path.stem)
def test_a_reproducer_opens_whole(path):
    stored = json.loads(path.read_text())
    loaded = reproducer.load(path)
    assert codec.encode(loaded.call) == stored["call"]
    assert (loaded.case, loaded.message) == (stored["case"], stored["message"])


def test_a_run_record_opens_whole():
    loaded = loading.load(V1 / "run-cpu.json")
    assert json.loads(loaded.to_json()) == json.loads((V1 / "run-cpu.json").read_text())


def test_a_known_defect_file_opens():
    (defect,) = entries.load(V1 / "site.toml")
    assert (defect.backends, defect.ceiling.model) == (("cpu", "rocm"), "unshared")
    assert defect.witness["upstream"].tolist() == [-1]
