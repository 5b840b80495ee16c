"""What a known defect grants in a real run, and what it does not."""

import json
import shutil
import subprocess
import sys

import pytest
from lxml import etree

SINGLE, WITNESS = "hypot.values.float32", "hypot.known.large-x"
ENTRY = """
version = 1
[[defect]]
id = "large-x"
subsystem = "hypot"
summary = "Too long for large x"
scope = {{ backends = ["cpu"], torch = "{torch}" }}
region = {region}
ceiling = {ceiling}
[defect.witness]
property = "values"
call = {{ x = {{ array = [950], dtype = "float32", shape = [33] }}, y = {{ array = [1], dtype = "float32", shape = [33] }} }}
"""  # noqa: E501
DEFECT = "result[x > 900] *= 1.001"


def run(site, *options, status, region="{ x = { above = 900 } }", ceiling="{ relative = 2e-3 }", torch=">=2"):
    site.write("site.toml", ENTRY.format(region=region, ceiling=ceiling, torch=torch))
    site.run("--known", "site.toml", *options, status=status)
    return site.outcomes().get(WITNESS), site.outcomes()[SINGLE]


def test_a_known_defect_is_green_and_named(site):
    site.plant(DEFECT)
    assert run(site, "--runxfail", status=0) == ("known", "passed")
    assert site.results()[SINGLE]["excused"]["large-x"] > 0
    assert "large-x" in etree.parse(site.reports / "junit-cpu.xml").find(".//skipped").get("message")
    site.gpucts("replay", site.reports / site.results()[WITNESS]["reproducer"], status=1)


def test_the_witness_runs_even_when_it_is_not_selected(site):
    site.plant(DEFECT)
    assert run(site, "-k", SINGLE, status=0) == (None, "passed")


def test_no_known_makes_each_fail(site):
    site.plant(DEFECT)
    assert run(site, "--no-known", status=1) == ("failed", "failed")


def test_a_witness_that_passes_is_fixed_and_grants_nothing(site):
    site.plant("result[(x > 900) & (x != 950)] *= 1.001")
    assert run(site, status=1) == ("fixed", "failed")
    assert "This looks like known defect large-x, but" in site.results()[SINGLE]["message"]


@pytest.mark.parametrize(
    ("fault", "outcomes"),
    [
        ("result[x > 800] *= 1.001", ("known", "failed")),
        (f"{DEFECT}; result[x > 960] *= 1.01", ("known", "failed")),
        ("result[x > 900] *= 1.01", ("failed", "failed")),
    ],
    ids=["outside the region", "beyond the ceiling", "witness beyond the ceiling"],
)
def test_the_search_goes_on(site, fault, outcomes):
    site.plant(fault)
    assert run(site, status=1) == outcomes


def test_a_defect_that_is_back_after_its_fix_fails(site):
    site.plant(DEFECT)
    assert run(site, torch="<2", status=1) == ("failed", "failed")


def test_a_region_that_crashes_is_steered_around_and_counted(site):
    site.plant("if x.numel() == 33: os.abort()")
    assert run(site, region="{ size = 33 }", ceiling='{ steer = ["crash"] }', status=0) == ("known", "passed")
    assert site.results()[SINGLE]["steered"]["large-x"] >= 1


def test_other_calls_are_drawn_in_place_of_steered_ones(site):
    site.run(status=0)
    unsteered = site.results()[SINGLE]["examples"]
    site.plant("if 33 <= x.numel() <= 60: os.abort()")
    run(site, region="{ size = { above = 32, below = 61 } }", ceiling='{ steer = ["crash"] }', status=0)
    result = site.results()[SINGLE]
    assert result["examples"] > unsteered - result["steered"]["large-x"]


def test_a_crash_that_a_used_worker_hides_is_not_called_fixed(site):
    site.plant("if x.numel() == 33 and not hasattr(torch, 'used'): os.abort()\ntorch.used = True")
    assert run(site, region="{ size = 33 }", ceiling='{ steer = ["crash"] }', status=0) == ("known", "passed")
    assert site.results()[SINGLE]["steered"]["large-x"] >= 1


@pytest.mark.parametrize(("torch", "outcome"), [(">=99", "passed"), ("<2", "passed"), (">=2", "fixed")])
def test_only_a_release_that_should_have_the_defect_is_called_fixed(site, torch, outcome):
    assert run(site, torch=torch, status=0) == (outcome, "passed")


@pytest.mark.parametrize("fault", ["os.abort()", "result = result[1:]"], ids=["crash", "other quantity"])
def test_an_unrelated_fault_in_the_witness_leaves_the_entry_in_force(site, fault):
    site.plant(f"{DEFECT}\nif (x == 950).all(): {fault}")
    witness, case = run(site, region='{ quantity = "length", x = { above = 900 } }', status=1)
    assert (witness in ("crashed", "failed"), case) == (True, "passed")
    assert "the defect still applies" in site.results()[WITNESS]["message"]


def test_a_fault_on_top_of_the_defect_in_the_witness_is_one_red(site):
    site.plant(f"{DEFECT}\nif (x == 950).all(): result *= 2")
    assert run(site, status=1) == ("failed", "passed")
    assert "worse than this known defect allows" in site.results()[WITNESS]["message"]


def test_a_witness_outside_its_region_grants_nothing(site):
    site.plant(DEFECT)
    assert run(site, region="{ x = { above = 900, below = 949 } }", status=1) == ("failed", "failed")
    assert "outside the inputs that this known defect covers" in site.results()[WITNESS]["message"]


@pytest.mark.parametrize(
    ("fault", "in_region"),
    [("result *= 2", False), ("result[x > 0] *= 2", True)],
    ids=["everywhere", "only in the region"],
)
def test_a_failures_script_passes_on_a_torch_that_has_only_the_known_defect(site, fault, in_region):
    defect = "result[x > 0] *= 1.001"
    site.plant(f"{defect}\n{fault}")
    run(site, "-k", SINGLE, region="{ x = { above = 0 } }", status=1)
    saved = site.reports / site.results()[SINGLE]["reproducer"]
    assert (json.loads(saved.read_text())["call"]["x"]["array"][0] > 0) == in_region
    script = [sys.executable, saved.with_suffix(".py")]
    assert subprocess.run(script, env=site.environment, capture_output=True).returncode == 1
    site.plant(defect)
    assert subprocess.run(script, env=site.environment, capture_output=True).returncode == 0


def test_a_case_whose_every_result_is_excused_is_no_pass(site):
    site.plant("result *= 1.001")
    assert run(site, "--require=hypot", region="{ x = { above = -inf } }", status=1) == ("known", "known")
    assert site.results()[SINGLE]["judged"] == {}
    assert site.outcomes()["run.required.hypot"] == "error"


def test_a_witness_that_another_entry_excuses_is_not_called_fixed(site):
    site.plant(DEFECT)
    other = ENTRY.format(region="{ x = { above = 900 } }", ceiling="{ relative = 2e-3 }", torch=">=2")
    site.write("other.toml", other.replace("large-x", "other"))
    assert run(site, "--known=other.toml", ceiling="{ relative = 1e-6 }", status=0) == ("skipped", "passed")


def test_a_defect_that_nobody_has_seen_here_is_not_called_fixed(site):
    entry = ENTRY.format(region="{ x = { above = 900 } }", ceiling="{ relative = 2e-3 }", torch=">=2")
    site.write("site.toml", entry.replace('["cpu"]', '["cuda"], unobserved = ["cpu"]'))
    site.run("--known=site.toml", "-k", "known", status=0)
    assert site.outcomes() == {WITNESS: "passed"}
    site.edit("subsystem.py", "    x, y = call", "    if (call['x'] == 950).all(): return\n    x, y = call")
    site.plant(DEFECT)
    site.run("--known=site.toml", status=0)
    assert site.outcomes()[WITNESS] == "skipped"


def test_one_entry_and_its_one_witness_serve_two_subsystems(site):
    shutil.copytree(site.cases / "hypot", site.cases / "twin")
    for file in (site.cases / "twin").glob("*.py"):
        file.write_text(file.read_text().replace("cases.hypot", "cases.twin").replace('"hypot"', '"twin"'))
    also = (
        '[[defect.also]]\nsubsystem = "twin"\nregion = { x = { above = 900 } }\nceiling = { relative = 2e-3 }'
    )
    entry = ENTRY.format(region="{ x = { above = 900 } }", ceiling="{ relative = 2e-3 }", torch=">=2")
    site.write("site.toml", entry + also)
    site.plant(DEFECT)
    site.run("--known=site.toml", "--subsystem=twin", status=0)
    assert site.results()["twin.values.float32"]["excused"]["large-x"] > 0
    assert not [case for case in site.results() if ".known." in case]
    for fault in "result[(x > 900) & (x != 950)] *= 1.001", f"{DEFECT}; result[x > 960] *= 1.01":
        site.plant(fault)
        site.run("--known=site.toml", "-k", "twin.values.float32", "--shrink-timeout=0", status=1)
