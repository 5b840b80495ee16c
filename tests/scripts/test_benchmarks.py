"""The table of `make bench` measures what it says, and fails when a command did not do its work."""

import importlib
import sys
from argparse import Namespace
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks/commands"

ORPHAN = """
import os, time
if not os.fork():
    memory = b"x" * 2**29
    time.sleep(1)
    open("done", "w").close()
    os._exit(0)
while not os.path.exists("done"):
    time.sleep(0.05)
print("finished")
"""


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("rows")


@pytest.fixture
def bench(rows, tmp_path):
    options = Namespace(python=sys.executable, device="cpu", keep=None, run_options=[])
    return importlib.import_module("bench").Bench(tmp_path, options)


def test_the_peak_includes_a_process_that_the_command_never_waits_for(bench):
    measured = bench.command(sys.executable, "-c", ORPHAN)
    assert measured.peak_mib > 512
    assert measured.text.strip() == "finished"


def test_a_command_that_fails_is_not_a_measurement(rows, bench):
    with pytest.raises(rows.NotMeasured, match=r"(?s)exit status 4.*no-such-defect"):
        bench.gpucts("known", "no-such-defect")


def test_the_made_up_reports_are_ones_that_gpucts_reads(rows, bench):
    assert "regression" in rows.ROWS["compare.small"](bench).measured.text


@pytest.mark.parametrize(("shown", "is_met"), [("0:00:18", False), ("0:01:00", True), ("0:03:00", False)])
def test_an_estimate_is_compared_with_the_time_that_was_left(rows, monkeypatch, shown, is_met):
    output = [(1, "about 1:00:00 left"), (20, f"about {shown} left")]
    monkeypatch.setattr(rows, "smoke", lambda _: rows.Row("", rows.Measurement(100, 1, 0, output)))
    assert rows.estimate(None).is_met == is_met
