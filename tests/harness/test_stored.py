"""What users stored with a release must open in every later one. Never edit the files in tests/stored."""

import json
from pathlib import Path

import pytest

from gpucts.known import entries
from gpucts.registry import subsystem_named
from gpucts.reports import loading
from gpucts.repro import codec, reproducer

STORED = Path(__file__).parents[1] / "stored"


def each(pattern):
    return pytest.mark.parametrize("path", sorted(STORED.glob(pattern)), ids=lambda path: path.stem)


@each("*/*.*.json")
def test_a_reproducer_opens_whole(path):
    stored = json.loads(path.read_text())
    loaded = reproducer.load(path)
    upgrade = subsystem_named(loaded.subsystem).upgrade  # each subsystem tests its own
    assert codec.encode(loaded.call) == codec.encode(
        upgrade.call(loaded.property, codec.decode(stored["call"]))
    )
    assert (loaded.case, loaded.message) == (stored["case"], stored["message"])


def test_a_failure_that_only_its_message_calls_flaky_keeps_its_hit_rate():
    assert reproducer.load(STORED / "b92b7c4/segment_reduce.forward.max.float64.json").flaky == (9, 21)


@each("*/run-*.json")
def test_a_run_record_opens_whole(path):
    added = {"revision", "error", "replay", "summary", "worst_at_zero", "worst_cell"}

    def without_added(table):
        return {key: value for key, value in table.items() if key not in added}

    rewritten = json.loads(loading.load(path).to_json(), object_hook=without_added)
    assert rewritten == json.loads(path.read_text(), object_hook=without_added)


def test_a_drafted_known_defect_file_opens():
    (defect,) = entries.load(STORED / "b92b7c4/site.toml")
    assert (defect.ceiling.absolute, defect.witness["reduce"]) == (1.3, "sum")
    assert [*defect.region.boxes[0]] == ["quantity", "dtype", "mode"]


def test_a_known_defect_file_opens():
    (defect,) = entries.load(STORED / "v1/site.toml")
    assert (defect.backends, defect.ceiling.model) == (("cpu", "rocm"), "unshared")
    assert defect.witness["upstream"].tolist() == [-1]
