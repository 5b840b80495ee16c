"""Reports that lack a field get it from their text, so that they compare and merge with today's."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpucts.errormap import Plot
from gpucts.fleet import changes, sources
from gpucts.record import Axis, RunRecord
from gpucts.reports import loading, migration

STORED = Path(__file__).parents[2] / "stored"
ADDED = {"revision", "error", "replay", "summary", "worst_at_zero", "worst_cell"}
SINGLE = "hypot.values.float32"


def as_revision_1(path, folder, **replaced):
    def older(table):
        return {key: replaced.get(key, value) for key, value in table.items() if key not in ADDED}

    folder.mkdir()
    (folder / path.name).write_text(json.dumps(json.loads(path.read_text(), object_hook=older)))
    return folder / path.name


def kinds_of_change(old, new):
    reports = (sources.find(path)[0].load() for path in (old, new))
    return [change.kind for change in changes.between("cpu", *reports)]


def test_the_text_gives_the_fields_that_a_run_writes_today(site, tmp_path):
    site.plant("raise RuntimeError('planted at 0x1234')")
    site.run("-k", SINGLE, "--shrink-timeout=0", "--report-dir=a b", "--allow-gpu-faults", status=1)
    path = site.folder / "a b/run-cpu.json"
    (case,) = loading.load(path).cases
    assert case.error == "exception: RuntimeError: planted at 0x1234"
    assert case.replay == [f"a b/failures/cpu/{SINGLE}.json", "--allow-gpu-faults"]
    older = as_revision_1(path, tmp_path / "older")
    assert loading.load(older) == loading.load(path)
    assert kinds_of_change(older, path) == [changes.Kind.STILL_FAILING]


def test_a_case_that_checks_nothing_is_still_the_same_failure_in_the_new_words(site, tmp_path):
    site.edit("subsystem.py", "    x, y = call", "    return\n    x, y = call")
    site.run("-k", SINGLE, status=1)
    path = site.reports / "run-cpu.json"
    older = as_revision_1(path, tmp_path / "older", message="the case judged nothing", cause=None)
    assert kinds_of_change(older, path) == [changes.Kind.STILL_FAILING]


def test_the_text_of_the_worst_point_gives_the_cell_that_a_map_records_today():
    axis, points = Axis("a", (0, 1, 2, 3)), np.array([0.5, 2.5, 1.5])
    everywhere, errors = np.ones(3, bool), np.array([1e13, 1e14, 0])
    drawn = Plot("m", axis, points, axis, points[::-1]).draw(errors, everywhere, {}, everywhere)
    older = RunRecord("cpu", maps={"m": replace(drawn, worst_cell="")})
    migration.complete_record(older)
    assert older.maps["m"].worst_cell == drawn.worst_cell == "2,2"


@pytest.mark.parametrize("path", sorted(STORED.glob("b92b7c4/run-*.json")), ids=lambda path: path.stem)
def test_a_stored_known_defect_gets_its_summary(path):
    known = [case for case in loading.load(path).cases if case.defect and case.outcome == "known"]
    assert known
    for case in known:
        assert case.message == f"known defect {case.defect}: {case.summary}"
