"""Saved calls that fail only at times, or fault the GPU, under replay, draft and bisect."""

import json
import math
import sys

import pytest

from gpucts.repro import repeats

EVERY_NTH = """
    count = pathlib.Path(os.environ["GPUCTS_SITE"], "count")
    with count.open("a") as file:
        file.write("x")
    if count.stat().st_size % {} == 0:
        result = result * 2
"""


def save(site, note="", **more):
    call = {name: {"array": [value], "dtype": "float32"} for name, value in (("x", 3), ("y", 4))}
    names = {"case": "hypot.values.float32", "subsystem": "hypot", "property": "values", "device": "cpu"}
    message = f"hypot, float32 on cpu\n  length[0] = 10, allowed 5\n  {note}"
    fields = {"message": message, "environment": {}, "grant_known": True, "call": call, **more}
    site.write("saved.json", json.dumps({"format": "gpucts-reproducer", "version": 1} | names | fields))


@pytest.mark.parametrize(
    ("note", "more", "period"),
    [("flaky: this input failed in 2 of 21 runs", {}, 60), ("", {"flaky": [10, 21]}, 5), ("", {}, 3)],
    ids=["said in the message", "said in its key", "it came three times in a row by chance"],
)
def test_a_failure_that_comes_at_times_is_not_taken_for_gone(site, note, more, period):
    save(site, note, **more)
    site.plant(EVERY_NTH.format(period))
    assert f"it failed in run {period} of this replay" in site.gpucts("replay", "saved.json", status=1)


def test_a_flaky_failure_is_gone_only_after_enough_runs(site):
    save(site, flaky=[1, 21])
    site.plant(EVERY_NTH.format(10**6))
    assert "it was flaky, and passed 659 runs in a row" in site.gpucts("replay", "saved.json", status=0)
    assert (site.folder / "count").stat().st_size == 659
    printed = site.gpucts("replay", "saved.json", "--repeat-timeout=0", status=5)
    assert "passed 1 of the 659 runs" in printed


@pytest.mark.parametrize("rate", [0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 0.9])
def test_a_failure_that_comes_in_one_run_of_twenty_is_missed_once_in_a_hundred_at_most(rate):
    """A run confirms a failure twice, and twenty times if one of those passes."""
    missed = rate**2 * (1 - rate) ** repeats.needed(None)
    for again in range(20):
        ways = math.comb(20, again) - (math.comb(18, again - 2) if again >= 2 else 0)
        chance = ways * rate**again * (1 - rate) ** (20 - again)
        missed += chance * (1 - rate) ** repeats.needed((1 + again, 21))
    assert missed < 0.01


def test_a_draft_of_a_flaky_failure_says_that_it_is(site):
    save(site, flaky=[2, 21])
    site.plant(EVERY_NTH.format(60))
    report = site.gpucts("draft", "issue", "saved.json", "--device=cpu", status=0)
    assert "failed in 2 of 21 runs, so run the script many times" in report


@pytest.mark.parametrize("more", [{"flaky": [10, 21]}, {}])
def test_no_entry_is_drafted_whose_witness_would_switch_it_off_at_random(site, more):
    save(site, **more)
    site.plant(EVERY_NTH.format(2))
    assert "it is flaky" in site.gpucts("draft", "known", "saved.json", "-o", "site.toml", status=1)
    assert not (site.folder / "site.toml").exists()


def test_bisect_does_not_stop_repeating_at_another_failure(site):
    save(site, flaky=[10, 21])
    other = "    verdict.equal('sign', 1, -1)\n    verdict.reach("
    site.edit("subsystem.py", "    verdict.reach(", other)
    site.plant(EVERY_NTH.format(4))
    assert "it fails on both" in site.gpucts("bisect", "saved.json", sys.executable, sys.executable, status=1)


@pytest.fixture
def faulting(site):
    """Every call of hypot faults on purpose, and the CPU counts as a real card."""
    save(site)
    site.plant(EVERY_NTH.format(1))
    site.edit("subsystem.py", "ask_cpu=True", "marks=['faults_gpu']")
    as_a_card = (
        "from gpucts.engine.tester import Tester\nTester.may_fault = property(lambda t: t.allow_faults)\n"
    )
    site.edit("subsystem.py", "VALUES = ", f"{as_a_card}VALUES = ")
    return site


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["replay", "saved.json"], 1, "FAILED"),
        (["draft", "issue", "saved.json"], 0, "It faults the GPU on purpose"),
        (["draft", "known", "saved.json", "-o", "site.toml"], 0, "where it covered"),
        (["bisect", "saved.json", sys.executable, sys.executable], 1, "it fails on both"),
    ],
    ids=["replay", "issue", "known", "bisect"],
)
def test_a_card_is_faulted_only_when_that_is_allowed(faulting, words, status, said):
    assert "add --allow-gpu-faults" in faulting.gpucts(*words, status=5)
    assert not (faulting.folder / "count").exists()
    assert said in faulting.gpucts(*words, "--allow-gpu-faults", status=status)


def test_an_entry_is_not_called_green_by_a_case_that_was_skipped(site):
    save(site)
    site.plant(EVERY_NTH.format(1))
    site.edit("test_values.py", "    calls = ", "    pytest.skip('not today')\n    calls = ")
    assert "not today" in site.gpucts("draft", "known", "saved.json", "-o", "site.toml", status=5)
    assert not (site.folder / "site.toml").exists()
