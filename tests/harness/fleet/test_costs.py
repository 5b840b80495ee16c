"""Cost figures: how they are kept, compared and plotted."""

import json
from pathlib import Path

import pytest
from lxml import etree
from made_up_reports import case, write

from gpucts.figures import Figure
from gpucts.reports.loading import load
from gpucts.verdict import Verdict

PEAK = Figure("count", 3 * 2**29, "bytes")
SUM = Figure("time", 3700.4, "times a dense sum", 0.04)
NOISY = Figure("time", 2.5, "times a copy", 0.9, "the samples disagree")


def test_figures_reach_the_record_and_junit_through_a_merge(gpucts):
    write("one", case("a.cost.x", costs={"peak": PEAK}), case("a.other"), shard=(1, 2))
    write("two", case("a.cost.y", costs={"sum": SUM, "P <&>": NOISY}), shard=(2, 2))
    gpucts("merge", "one", "two", "-o", "all")
    path = Path("all/run-cuda-0.json")
    assert [each.costs for each in load(path).cases] == [{"peak": PEAK}, {"sum": SUM, "P <&>": NOISY}, {}]
    assert "costs" not in json.loads(path.read_text())["cases"][2]
    assert [out.text.splitlines() for out in etree.parse("all/junit-cuda-0.xml").iter("system-out")] == [
        ["cost: peak: 1.5 GiB"],
        [
            "cost: sum: 3,700 times a dense sum (±4%)",
            "cost: P <&>: 2.5 times a copy (too noisy to compare: the samples disagree)",
        ],
    ]


@pytest.mark.parametrize(("old", "new"), [("3700.4", "-1"), ("3700.4", "null"), ('"time"', '"speed"')])
def test_a_damaged_figure_is_refused(gpucts, old, new):
    write("one", case("a.cost.x", costs={"sum": SUM}))
    path = Path("one/run-cuda-0.json")
    path.write_text(path.read_text().replace(old, new))
    assert "not a usable run record" in gpucts("compare", "one", "one", status=4)


def test_a_case_keeps_its_largest_count_and_its_least_noisy_time():
    verdict = Verdict()
    for figure in (Figure("count", 1, "bytes"), PEAK, Figure("count", 2, "bytes")):
        verdict.cost("peak", figure)
    for figure in (NOISY, SUM, Figure("time", 1, noise=0.1)):
        verdict.cost("sum", figure)
    assert verdict.tally.costs == {"peak": PEAK, "sum": SUM}
    assert verdict.tally.suffices


def count(value, **fields):
    return Figure("count", value, "calls", **fields)


def ratio(value, seconds=None, **fields):
    return Figure("time", value, "times a copy", seconds=seconds or value * 1e-5, **fields)


def compared(gpucts, old, new, status=0, card="A", **fields):
    write("old", case("a.cost.x", costs={"f": old}))
    write("new", case("a.cost.x", costs={"f": new}, **fields), case("a.b"), day=2, environment={"card": card})
    return gpucts("compare", "old", "new", status=status)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        (count(10), count(11), "f: 10 → 11 calls (+10%)"),
        (count(0), count(1), "f: 0 → 1 calls on"),
        (PEAK, Figure("count", 2**31, "bytes"), "f: 1.5 GiB → 2 GiB (+33%)"),
        (ratio(3), ratio(6), "f: 3 → 6 times a copy (2.0 times as much); the work itself: 30 µs → 60 µs"),
        (ratio(3, noise=0.2), ratio(300, noise=0.2), "30 µs → 3 ms"),
        (ratio(3, 1e-3), ratio(12, 0.4), "1 ms → 400 ms"),  # far more than a busy machine explains
    ],
)
def test_a_count_that_grew_by_a_tenth_or_a_time_that_doubled_is_red(gpucts, old, new, line):
    printed = compared(gpucts, old, new, status=1)
    assert "Costs that grew: 1\n  a.cost.x\n" in printed
    assert line in printed


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        (count(100), count(109), "(+9.0%)"),
        (count(100), count(50), "(-50%)"),
        (count(1), count(0), "(-100%)"),
        (ratio(3), ratio(5.7), "(+90%)"),
        (ratio(3), ratio(1), "(-67%)"),
        (ratio(3, 1e-3), ratio(9, 1e-3), "1 ms → 1 ms"),  # the yardstick got faster
        (ratio(3, 1e-3), ratio(6, 3e-3), "1 ms → 3 ms"),  # the yardstick shows a busier machine
    ],
)
def test_other_changes_are_listed(gpucts, old, new, line):
    assert line in compared(gpucts, old, new).partition("Other changes in cost: 1")[2]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (count(0), count(0)),
        (count(10, noise=0.2), count(11)),
        (ratio(3), ratio(3.5)),
        (ratio(3, noise=0.2), ratio(5, noise=0.2)),
    ],
)
def test_noise_is_not_listed(gpucts, old, new):
    assert "a.cost.x" not in compared(gpucts, old, new)


@pytest.mark.parametrize(
    ("old", "new", "fields", "reason"),
    [
        (count(1), count(9), {"card": "B"}, "the hardware differs: A → B"),
        (count(1), count(9), {"stand_in": "fake"}, "A → A (a stand-in)"),
        (count(1, basis="a"), count(9, basis="b"), {}, "measured different things"),
        (NOISY, ratio(99), {}, "too noisy: the samples disagree"),
        (ratio(0.1), NOISY, {"outcome": "skipped"}, "too noisy: the samples disagree"),
    ],
)
def test_costs_that_cannot_be_compared_say_why_and_fail_nothing(gpucts, old, new, fields, reason):
    printed = compared(gpucts, old, new, status=int("stand_in" in fields), **fields)
    assert f"{reason}" in printed.partition("Costs that were not compared: 1")[2]
    assert "Costs that grew" not in printed
