from types import SimpleNamespace

import numpy as np
import pytest

from gpucts.errormap import Plot
from gpucts.record import Axis
from gpucts.regions import Ceiling, OneOf, Range, Region
from gpucts.verdict import Verdict
from gpucts_reference.formats import FORMATS
from gpucts_reference.interval import Interval

X = np.array([1.0, 2.0, 3.0])
ALLOWED = Interval.between(X, X - 0.125, X + 0.125)


def defect(name="it", low=2, **ceiling):
    region = Region(({"quantity": OneOf(("y",)), "x": Range(min=low)},))
    return SimpleNamespace(id=name, region=region, ceiling=Ceiling(**ceiling))


def judged(got, *known, allowed=ALLOWED, active=True, **options):
    verdict = Verdict({}, known, lambda entry: active)
    verdict.within("y", got, allowed, {"x": lambda: X, "doubled": Interval.exactly(2 * X)}, **options)
    return verdict


def test_a_pass_counts_and_reports_its_worst_error():
    verdict = judged([1, 2.0625, 3], inputs={"x": X})
    assert (verdict.mismatches, verdict.tally.judged, verdict.tally.worst.share) == ([], {"elements": 3}, 0.5)
    assert verdict.tally.worst.where.endswith("at x = 2")


@pytest.mark.parametrize("got", [[1, 2, 3.2], [1, np.nan, 3], [1, 2], [[1, 2, 3]]])
def test_wrong_values_and_shapes_fail(got):
    assert len(judged(got).mismatches) == 1


def test_no_answer_is_never_a_pass():
    no_answer = Interval.between(np.nan, np.nan, np.nan)
    assert all(judged(got, allowed=no_answer).mismatches for got in (0.0, np.nan))


def test_weak_elements_add_to_no_total():
    weak = Interval(X, X - 1, X + 1, X < 0, X > 1)
    tally = judged(X, allowed=weak).tally
    assert (tally.judged, tally.weak) == ({"elements": 1}, 2)


@pytest.mark.parametrize(
    ("ceiling", "under", "beyond"),
    [
        ({"absolute": 1}, 4, 4.25),
        ({"relative": 0.5}, 4.5, 4.75),
        ({"tolerances": 4}, 2.5, 2.4),
        ({"values": (0, np.nan)}, np.nan, 1),
        ({"model": "doubled"}, 6, 5),
    ],
)
def test_each_ceiling_excuses_so_much_and_no_more(ceiling, under, beyond):
    entry = defect(**ceiling)
    assert judged([1, 2, under], entry).tally.excused == {"it": 1}
    assert not judged([1, 2, under], entry).mismatches
    assert judged([1, 2, beyond], entry).mismatches
    assert judged([1, 2, under], entry, active=False).mismatches
    assert judged([1, 2, under], defect(low=4, **ceiling)).mismatches


def test_what_is_excused_or_set_aside_makes_no_pass():
    verdict = Verdict({"x": 2}, [defect(messages=("= 7",), values=(0,))], lambda entry: True)
    verdict.equal("y", 7, 1)
    assert not verdict.within("y", X * 0, ALLOWED).any()
    assert (verdict.mismatches, verdict.tally.judged) == ([], {})
    with verdict.aside():
        verdict.equal("dtype", 1, 1)
    assert not verdict.tally.suffices
    verdict.equal("y", 1, 1)
    assert verdict.tally.suffices


def test_any_one_of_overlapping_ceilings_suffices():
    assert not judged([1, 0, 6], defect("a", values=(0,)), defect("b", model="doubled")).mismatches


def test_laws_get_the_ceiling_only_inside_the_region():
    granted = Verdict({}, [defect(absolute=1)], lambda entry: True).granted("y", ALLOWED, {"x": X})
    assert granted.high.tolist() == [1.125, 3.125, 4.125]


def test_a_message_ceiling_excuses_only_that_message():
    verdict = Verdict({"x": 2}, [defect(messages=("= 7",))], lambda entry: True)
    verdict.equal("y", 7, 1)
    verdict.equal("y", 8, 1)
    assert [mismatch.got for mismatch in verdict.mismatches] == [8]


def test_the_map_tells_known_from_failed():
    plot = Plot("m", Axis("x", (0, 1.5, 2.5, 9)), X, Axis("y", (0, 1)), X * 0)
    drawn = judged([1, 0, 7], defect(values=(0,)), plots=[plot]).tally.maps["m"]
    assert (drawn.errors, drawn.known, drawn.failed) == (
        {"0,0": 0, "1,0": 16, "2,0": 32},
        {"1,0": "it"},
        ["2,0"],
    )


@pytest.mark.parametrize("name", FORMATS)
def test_formats_round_as_torch_does(name):
    import torch

    random = np.random.default_rng(0)
    values = random.integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    values = values[np.isfinite(values)]
    rounded = torch.from_numpy(values).to(getattr(torch, name)).double().numpy()
    assert np.array_equal(FORMATS[name].round(values), rounded)
    limits = torch.finfo(getattr(torch, name))
    assert (FORMATS[name].eps, FORMATS[name].largest, FORMATS[name].smallest_normal) == (
        limits.eps,
        limits.max,
        limits.tiny,
    )
