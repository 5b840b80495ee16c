"""The estimate of the time left, on simulated runs."""

import heapq
import random

import pytest

from gpucts.session.caseid import CaseId
from gpucts.session.time_left import TimeLeft


def worst_factor(stored, real, processes, alone=()):
    """Runs the longest cases first, and returns the estimate's error from the first tenth to the last."""
    free, events = [0] * processes, []
    for case in sorted(stored, key=lambda case: (case in alone, -stored[case])):
        ended = free[0] + real[case]
        if case in alone:  # its first second needs no turn
            ended = max(ended, max(free) + real[case] - 1)
        events += [(heapq.heapreplace(free, ended), 1, case), (ended, 0, case)]
    estimate, end, factors = TimeLeft(), max(free), []
    for now, starts, case in sorted(events):
        if starts:
            estimate.start(case, now)
        else:
            estimate.finish(case, now, skipped=real[case] < 0.002)
        if starts and 0.1 * end < now < 0.9 * end:
            factors.append(estimate.seconds(stored, 1, now, alone) / (end - now))
    return max(max(factors), 1 / min(factors))


@pytest.mark.parametrize("processes", [1, 8])
@pytest.mark.parametrize(
    "paces",
    [(1, 1, 1), (0.3, 0.3, 0.3), (4, 4, 4), (1, 2, 3), (0, 2, 2)],
    ids=["as stored", "fast", "slow", "uneven", "one subsystem skips"],
)
def test_the_estimate_is_within_a_factor_of_two_after_the_first_tenth(paces, processes):
    rng, stored, real = random.Random(0), {}, {}
    for number in range(150):
        case = CaseId("cuda-0", f"part{number % 3}.case{number}")
        stored[case] = round(rng.lognormvariate(0, 1), 1)
        real[case] = 0.001 + stored[case] * paces[number % 3] * rng.uniform(0.7, 1.4)
    assert worst_factor(stored, real, processes) < 2


@pytest.mark.parametrize("seconds", [(1, 2, 3), (1.1, 1.6, 2.1)], ids=["long turns", "short turns"])
def test_cases_that_need_the_whole_gpu_take_turns(seconds):
    stored = {CaseId("cuda-0", f"part.case{number}"): seconds[number % 3] for number in range(200)}
    alone = set([*stored][:30])
    assert worst_factor(stored, stored, 10, alone) < 2


def test_there_is_no_estimate_before_the_first_case():
    assert TimeLeft().seconds({CaseId("cpu", "part.case"): 1}, 1, now=5) is None


def test_a_case_that_waits_behind_those_that_need_the_whole_gpu_is_not_overdue():
    done, waiting, whole = (CaseId("cuda-0", name) for name in ("one.done", "one.waiting", "other.whole"))
    estimate = TimeLeft()
    for case in done, waiting, whole:
        estimate.start(case, 0)
    estimate.finish(done, 100)
    assert estimate.seconds({done: 100, waiting: 1, whole: 2}, 1, now=100, alone={whole}) < 5
