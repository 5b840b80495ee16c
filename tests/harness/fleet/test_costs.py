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
