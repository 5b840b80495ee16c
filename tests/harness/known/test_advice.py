"""The advice in an entry: how it is read, that the suite tests a workaround, and that ours is complete."""

import pytest

from gpucts.errors import BadInput
from gpucts.known import advice, entries
from gpucts.record import Advice

ENTRY = """
[[defect]]
id = "{id}"
subsystem = "{subsystem}"
summary = "Too long"
scope = {{ backends = ["cpu"] }}
region = {{ x = {{ min = {x}, max = {x} }} }}
ceiling = {{ relative = 2e-3 }}
witness = {witness}
{more}
"""
IGAMMA_CALL = (
    '{ property = "values", call = { functions = ["P"], dtype = "float32", '
    'a = { array = [1], dtype = "float32" }, x = { array = [1], dtype = "float32" } } }'
)


@pytest.fixture
def load(tmp_path):
    def load(more):
        entry = ENTRY.format(id="ours", subsystem="igamma", x=1, witness=IGAMMA_CALL, more=more)
        (tmp_path / "site.toml").write_text(f"version = 2{entry}")
        return entries.load(tmp_path / "site.toml")[0].advice

    return load


def test_advice_is_optional_and_reads_as_people_type_it(load):
    assert (load("").impact, load("").uses, load("").workaround) == (advice.UNRATED, (), "")
    typed = load('Impact = " Wrong Result"\nuses = ["Graphs ", "MALLOC_ASYNC", "our-trainer"]')
    assert (typed.impact, typed.uses) == ("wrong-result", ("graphs", "malloc-async", "our-trainer"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('impact = "crashes"', "unknown impact 'crashes'. Did you mean 'crash'"),
        ('uses = "graph"', "unknown use 'graph'. Did you mean 'graphs'"),
        ('uses = "graphs, ipc"', "a use is one word"),
        (f"workaround_call = {IGAMMA_CALL}", "workaround_call needs a `workaround`"),
        ('workaround = "Wait"\nworkaround_call = { property = "value", call = {} }', "unknown property"),
    ],
)
def test_bad_advice_is_rejected_with_its_cause(load, line, cause):
    with pytest.raises(BadInput, match=rf"site\.toml: defect 1 \(ours\): .*{cause}"):
        load(line)


def test_the_ranking_is_by_impact_and_then_by_what_else_a_program_needs():
    ranked = [
        Advice("s", "z-plain", "", "wrong-result", ("graphs", "float16", "bfloat16")),
        Advice("s", "y-needs-more", "", "wrong-result", ("graphs", "pools", "threads")),
        Advice("s", "x-needs-a-mistake", "", "wrong-result", ("graphs", "mistakes")),
        Advice("s", "w-crashes", "", "crash", ("graphs",)),
        Advice("s", "v-says-nothing", ""),
    ]
    unrelated = Advice("s", "unrelated", "", "wrong-result", ("ipc",))
    assert advice.worst_first([unrelated, *reversed(ranked)], ["graphs", "bfloat16"]) == ranked
    assert advice.also_needs(ranked[0], ["graphs"]) == ["float16 or bfloat16"]


def test_every_shipped_entry_has_its_advice():
    shipped = entries.load_own_advice()
    assert len(shipped) > 137
    assert [each.case_id for each in shipped if not (each.impact and each.uses and each.example)] == []
    assert {word for each in shipped for word in each.uses} <= advice.USES.keys()


def hypot_call(x):
    arrays = f'x = {{ array = [{x}], dtype = "float32" }}, y = {{ array = [1], dtype = "float32" }}'
    return f'{{ property = "values", call = {{ {arrays} }} }}'


def test_a_workaround_that_does_not_work_fails_its_case(site):
    """Each entry has an x of its own, and a workaround that passes another."""
    site.plant("result[x > 900] *= 1.001")
    inputs = {"works": (910, 1), "still-wrong": (920, 999), "meets-another": (930, 910), "gone": (800, 999)}
    text = "version = 2"
    for name, (x, instead) in inputs.items():
        more = (
            f'impact = "wrong-result"\nworkaround = "Pass {instead}"\nworkaround_call = {hypot_call(instead)}'
        )
        text += ENTRY.format(id=name, subsystem="hypot", x=x, witness=hypot_call(x), more=more)
    output = site.run("--known", site.write("site.toml", text), "-k", "hypot.known", status=1)
    cases = {case.removeprefix("hypot.known."): result for case, result in site.results().items()}
    assert [cases[name]["outcome"] for name in inputs] == ["known", "failed", "failed", "fixed"]
    assert [name for name in inputs if cases[name].get("workaround_passed")] == ["works"]
    assert "known defect still-wrong does not work: Pass 999" in cases["still-wrong"]["message"]
    assert "its call runs into known defect works" in cases["meets-another"]["message"]
    assert output.splitlines()[-2].startswith(
        "Known defects: 1 silently wrong result. For advice: gpucts known"
    )

    listed = " ".join(site.gpucts("known", "reports", status=0).split())
    assert "1 known defect: 1 silently wrong result." in listed
    assert "Workaround: Pass 1." in listed
    assert "Failed there, as the reports explain: 2 other known defects." in listed
    assert "gone" not in listed
