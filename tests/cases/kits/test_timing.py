"""The timed cases' rules, on made-up or recorded samples and a made-up clock. Nothing is timed here."""

import itertools
import json
import lzma
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpucts.host import Host
from gpucts.known import entries
from gpucts.regions import LazyFacts
from gpucts.verdict import Verdict
from gpucts_cases.igamma.branches import branches
from gpucts_cases.igamma.worker.timing import BRANCHES
from gpucts_cases.kits.timing import GrowsTooFast, TooSlow, assess
from gpucts_cases.kits.worker import timing
from gpucts_cases.kits.worker.timing import PASSES, Job
from gpucts_cases.segment_reduce.timing import TIMED
from gpucts_cases.segment_reduce.worker.timing import job_of
from gpucts_reference.formats import FORMATS
from gpucts_reference.igamma import evaluate
from gpucts_reference.segment_reduce import IDENTITIES

RECORDED_TIMES = Path(__file__).parents[2] / "harness/fleet/time_noise.json.xz"
REQUEST = Job("request", "blocks", (), "work()", "yardstick()", "a view")
KERNEL = replace(REQUEST, name="kernel", proportional=True, ratio_limit=1000)


def samples(*large, small=1, large_yardstick=1, gpu_delay=0):
    """One value in `large` stands for every pass."""
    passes = large if large[1:] else large * PASSES
    return [[(small, 1, gpu_delay)] * PASSES, [(work, large_yardstick, gpu_delay) for work in passes]]


@pytest.mark.parametrize(
    ("job", "seen", "problem"),
    [
        (REQUEST, samples(3.9), None),
        (REQUEST, samples(5), GrowsTooFast(growth=5, allowed=4)),
        (REQUEST, samples(5, large_yardstick=2), None),
        (REQUEST, samples(5, 5, 1, 5, 5), GrowsTooFast(growth=5, allowed=4)),
        (KERNEL, samples(39), None),
        (KERNEL, samples(100, large_yardstick=10), GrowsTooFast(growth=100, allowed=40)),
        (KERNEL, samples(3700, small=370), TooSlow(ratio=3700, allowed=1000, yardstick="a view")),
    ],
)
def test_a_time_may_grow_only_as_the_job_needs(job, seen, problem):
    assert assess(job, 100, seen)[1] == problem


def test_one_disturbed_pass_changes_nothing():
    assert assess(REQUEST, 100, samples(2, 2, 900, 2, 2)) == assess(REQUEST, 100, samples(2))


@pytest.mark.parametrize(
    ("seen", "reason"),
    [
        (samples(1, 1, 2, 2, 3), "its passes differ"),
        (samples(9, 9, 9, 1, 1), "only some passes"),
        (samples(9, gpu_delay=0.002), "another process is using the GPU"),
    ],
)
def test_a_noisy_time_says_so_and_fails_nothing(seen, reason):
    figures, problem = assess(REQUEST, 100, seen)
    assert problem is None
    assert reason in figures["request (blocks = 100)"].too_noisy


def segment_jobs(*layouts):
    return {"jobs": [{"size": 16000, "reduce": "sum", "backward": False, "layout": each} for each in layouts]}


def judged(call, *seen):
    TIMED.judge(call, {"samples": seen}, verdict := Verdict())
    return verdict


def test_a_case_with_only_noisy_times_is_not_a_pass():
    tally = judged(segment_jobs("skewed"), samples(1, 1, 2, 2, 3)).tally
    assert not tally.suffices
    assert [*tally.unrun] == ["too noisy to time: its passes differ by more than 25%"]


def test_a_failure_shrinks_to_its_worst_job_and_then_to_half_the_size():
    call = segment_jobs("few long", "skewed", "many short")
    worst, milder = judged(call, samples(10), samples(41), samples(100)).mismatches
    assert "many short" in worst.message
    [alone] = TIMED.simpler(call, worst)
    assert alone == segment_jobs("many short")
    assert [each["jobs"][0]["size"] for each in TIMED.simpler(alone, worst)] == [8000]
    assert [*TIMED.simpler(alone, milder)] == []  # a smaller job would fail only now and then


def test_no_job_that_stock_torch_must_pass_is_near_its_limit():
    """A faster host has a faster yardstick, which would turn such a job red."""
    recorded = json.loads(lzma.decompress(RECORDED_TIMES.read_bytes()))["NVIDIA H100, on several hosts"]
    regions = [defect.region for defect in entries.load_all([]) if defect.subsystem == "segment_reduce"]
    for reduce, backward, layout, columns in itertools.product(
        IDENTITIES, (False, True), ("few long", "many short", "skewed"), ({}, {"columns": 16})
    ):
        keys = {"size": 4_096_000, "reduce": reduce, "backward": backward, "layout": layout, **columns}
        job = job_of(keys, Host("cuda"))
        facts = LazyFacts({"quantity": "time"}, TIMED.facts({"jobs": [keys]}))
        name = f"segment_reduce.cost.time.{reduce}: {job.name} (elements = 4,096,000)"
        if not any(region.holds(facts) for region in regions):
            assert max(run[name]["value"] for run in recorded if name in run) < job.ratio_limit / 2, name


def test_a_time_is_the_least_of_its_turns_and_includes_queued_work(monkeypatch):
    clock = SimpleNamespace(now=0, queued=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    calls = itertools.count()

    def launch(seconds):
        clock.queued += seconds + (0.001 if next(calls) % 50 == 0 else 0)

    def wait():
        clock.now, clock.queued = clock.now + clock.queued, 0

    times = timing.time_in_turn("launch(3e-4)", "launch(2e-5)", {"launch": launch}, wait)
    assert times == pytest.approx([3e-4, 2e-5])


@pytest.mark.parametrize("name", BRANCHES)
def test_igamma_is_timed_on_the_branch_that_the_job_names(name):
    a, x = BRANCHES[name]
    taken = branches(evaluate(np.full(3, float(a)), x * np.array([0.99, 1, 1.01])), FORMATS["float32"])
    assert [getattr(each, name.replace(" ", "_")).all() for each in taken.values()] == [True, True]
