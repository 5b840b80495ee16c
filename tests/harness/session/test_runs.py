"""Whole runs: reports, exit status, reproducers, and that green means something ran."""

import json
import re
import subprocess
import sys

import pytest
from lxml import etree

SINGLE, DOUBLE = "hypot.values.float32", "hypot.values.float64"
WRONG_ABOVE_900 = "result[x > 900] *= 1.001"


def test_the_worked_example_passes_and_is_reported(site, junit_schema):
    site.write("pytest.ini", "[pytest]\naddopts = --this-is-not-ours")
    site.write("conftest.py", "raise RuntimeError")
    output = site.run("--report-dir", site.reports, "--label=box", status=0)
    assert "box-cpu  hypot      2" in output
    report = etree.parse(site.reports / "junit-box-cpu.xml")
    junit_schema.assertValid(report)
    names = [(case.get("classname"), case.get("name")) for case in report.iter("testcase")]
    assert names == [("box-cpu.hypot", SINGLE), ("box-cpu.hypot", DOUBLE)]
    record, result = site.record("box-cpu"), site.results("box-cpu")[SINGLE]
    assert (record["format"], record["version"], record["seed"]) == ("gpucts-run", 1, 0)
    assert {"torch", "torch_commit", "card", "kernel", "allocator_settings"} <= record["environment"].keys()
    assert result["examples"] == 22
    assert result["judged"]["elements"] > 65
    assert 0 < result["worst"]["share"] < 1
    assert sum(record["regimes"]["hypot"].values()) == 44
    assert not (site.folder / ".hypothesis").exists()


def test_a_wrong_result_is_shrunk_replayed_and_scripted(site):
    site.plant(WRONG_ABOVE_900)
    site.edit("device.py", "import Call, Host, Observation", "import Call, Host, Observation, Unsupported")
    site.edit(
        "device.py", "    return {", "    if host.index: raise Unsupported('no such unit')\n    return {"
    )
    output = site.run("-k", SINGLE, status=1)
    assert "(1 of 1 elements wrong)" in output
    saved = f"reports/failures/cpu/{SINGLE}.json"
    assert f"replay: gpucts replay {saved}" in output
    assert "FAILED" in site.gpucts("replay", saved, status=1)

    def script(*arguments):
        without_us = "import runpy, sys; sys.modules.update(gpucts=None, gpucts_cases=None, numpy=None); "
        program = f"{without_us}runpy.run_path({saved[:-4] + 'py'!r}, run_name='__main__')"
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, cwd=site.folder, env=site.environment, capture_output=True, text=True)

    broken = script()
    assert (broken.returncode, "length[0] is still wrong" in broken.stderr) == (1, True), broken.stderr
    elsewhere = script("cpu:1")
    assert (elsewhere.returncode, elsewhere.stdout) == (2, "This cannot run here: no such unit\n")
    site.mend()
    assert script().returncode == 0
    assert "PASSED" in site.gpucts("replay", "reports/failures", "--device=cpu", status=0)


def test_a_seed_repeats_a_run_and_nightly_draws_a_new_one_even_in_ci(site):
    site.environment["CI"] = "true"

    def nightly(*options):
        site.run("--profile=nightly", "--scale=0.05", "-k", SINGLE, *options, status=0)
        return site.record()["seed"], site.results()[SINGLE]["worst"], site.results()[SINGLE]["judged"]

    first = nightly()
    assert nightly()[1:] != first[1:]
    assert nightly(f"--seed={first[0]}") == first


def test_a_missing_device_replaces_last_nights_green_file(site, junit_schema):
    site.environment["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("junit-cuda-0.xml", "junit-cuda-1.xml", "run-cuda-1.json", "junit-other-cpu.xml"):
        site.write(f"reports/{name}", "last night")
    site.write("reports/previous/run-cuda-2.json", "the night before")
    output = site.gpucts("run", "--device=cuda", status=4)
    assert "--device cuda: " in output
    assert "CUDA_VISIBLE_DEVICES" in output
    report = etree.parse(site.reports / "junit-cuda-0.xml")
    junit_schema.assertValid(report)
    assert [report.getroot().get(count) for count in ("tests", "errors")] == ["1", "1"]
    assert sorted(path.name for path in site.reports.rglob("*.xml")) == [
        "junit-cuda-0.xml",
        "junit-other-cpu.xml",
    ]
    assert [path.read_text() for path in (site.reports / "previous").iterdir()] == ["last night"]


def test_pytests_own_options_work(site):
    site.plant("if x.dtype == torch.float32: result += 1")
    site.run("-x", status=1)
    assert site.outcomes() == {SINGLE: "failed", DOUBLE: "not_run"}
    site.mend()
    site.run("--last-failed", status=0)
    assert (site.outcomes(), site.record()["filtered"]) == ({SINGLE: "passed"}, True)
    assert not (site.cases / ".pytest_cache").exists()


@pytest.mark.parametrize(
    "options",
    [["--collect-only"], ["--setup-only"], ["--setup-plan", "--duration=1h"], ["--fixtures-per-test"]],
    ids=" ".join,
)
def test_listing_the_cases_ends_and_leaves_reports_alone(site, options):
    site.write("reports/junit-cpu.xml", "last night")
    assert "test_values[cpu-float32]" in site.run(*options, status=0)
    assert (site.reports / "junit-cpu.xml").read_text() == "last night"


@pytest.mark.parametrize("spread", [[], ["-n2"]])
def test_pytests_own_junit_file_has_the_errors_of_the_run(site, spread):
    site.edit("subsystem.py", '    name="hypot",', '    name="hypot", features=["none"],')
    site.plant("if x.dtype == torch.float32: result += 1")
    site.run("--junitxml=own.xml", "--require=hypot:none", "--shrink-timeout=0", *spread, status=1)
    (suite,) = etree.parse(site.folder / "own.xml").iter("testsuite")
    red = {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")}
    assert red == {
        "test_values[cpu-float32]": ["failure"],
        "test_values[cpu-float64]": [],
        "run.required.hypot.none": ["error"],
    }
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["3", "1", "1"]


def test_a_plugin_cannot_make_a_red_run_green(site):
    site.write("cases/lenient.py", "def pytest_sessionfinish(session): session.exitstatus = 0")
    site.plant("result += 1")
    output = site.run("-plenient", "-k", SINGLE, "--shrink-timeout=0", status=1)
    assert output.splitlines()[-1].startswith("RED: 1 failure")


def test_a_call_that_cannot_run_costs_only_that_call(site):
    site.edit("device.py", "import Call, Host, Observation", "import Call, Host, Observation, Unsupported")
    refusal = "if call['x'].itemsize == 8 or len(call['x']) == 32: raise Unsupported('no such unit')"
    site.edit("device.py", "    return {", f"    {refusal}\n    return {{")
    site.edit("subsystem.py", 'regimes=["', 'regimes=["past a block", "')
    site.run(status=1)
    assert site.outcomes() == {SINGLE: "passed", DOUBLE: "skipped", "run.regimes.hypot": "error"}
    assert site.results()[SINGLE]["unrun"]["no such unit"] >= 1
    assert site.results()[DOUBLE]["message"] == "no such unit"


def test_a_feature_that_the_release_should_have_is_one_error(site):
    site.edit("subsystem.py", "Support(", "Support(missing={'long words': 'it came with 2.3'}, ")
    site.edit(
        "test_values.py", "    calls =", "    check.needs(*['long words'] * ('32' in dtype))\n    calls ="
    )
    site.run(status=1)
    assert site.outcomes() == {SINGLE: "skipped", DOUBLE: "passed", "run.missing.hypot.long-words": "error"}
    assert "BROKEN: long words" in site.gpucts("doctor", "--device=cpu", status=1)


def test_selecting_nothing_is_not_green(site):
    site.run("-k", "nothing_has_this_name", status=5)
    assert site.outcomes() == {"run.judged": "error"}


def test_skipping_everything_is_not_green(site):
    site.edit("subsystem.py", "Support(", "Support('no such unit here', ")
    assert "no such unit here" in site.run("--require=hypot", status=1)
    assert site.outcomes() == {
        SINGLE: "skipped",
        DOUBLE: "skipped",
        "run.judged": "error",
        "run.required.hypot": "error",
    }


def test_a_case_that_judges_nothing_is_an_error(site):
    site.edit("subsystem.py", "    x, y = call", "    if call['x'].itemsize == 4: return\n    x, y = call")
    site.run(status=1)
    assert site.outcomes() == {SINGLE: "error", DOUBLE: "passed"}


def test_one_call_that_cannot_run_does_not_make_a_skip_of_that(site):
    refusal = "if call['x'].size == 32: raise Unsupported('no such unit')"
    site.edit("subsystem.py", "import Call, Observation", "import Call, Observation, Unsupported")
    site.edit("subsystem.py", "    x, y = call", f"    {refusal}\n    return\n    x, y = call")
    site.run("-k", SINGLE, status=1)
    assert site.outcomes() == {SINGLE: "error"}


def test_a_broken_judge_is_an_error_with_its_input(site):
    site.edit("subsystem.py", "    x, y = call", "    1 / 0\n    x, y = call")
    assert "ZeroDivisionError" in site.run("-k", SINGLE, status=1)
    assert site.outcomes() == {SINGLE: "error"}
    assert site.results()[SINGLE]["reproducer"]


def test_a_survey_that_crashes_is_an_error(site):
    site.write("cases/gpucts_cases/hypot/probe.py", "import os\ndef look(call, host): os.abort()")
    site.edit(
        "subsystem.py",
        "probe: Support(",
        "probe: probe('gpucts_cases.hypot.probe:look', {}) or Support(",
    )
    assert "the feature probe of hypot failed: the worker was killed by SIGABRT" in site.run(status=1)
    assert site.outcomes() == {SINGLE: "skipped", DOUBLE: "skipped", "run.device.hypot": "error"}
    assert "BROKEN" in site.gpucts("doctor", "--device=cpu", status=1)


def test_a_full_run_that_misses_a_regime_is_not_green(site):
    site.edit("subsystem.py", 'regimes=["', 'regimes=["past a block", "')
    assert "hypot never reached these coverage goals: past a block" in site.run(status=1)
    assert not re.search("regime|coverage goal", site.run("-k", "hypot", status=0))


def test_leaving_out_the_cases_that_fault_the_gpu_keeps_the_regime_check(site):
    site.edit("subsystem.py", 'regimes=["', 'regimes=["past a block", "')
    site.edit("test_values.py", '["float32",', '[pytest.param("float32", marks=pytest.mark.faults_gpu),')
    assert "never reached" in site.run("-m", "not faults_gpu", "--subsystem=hypot", "-n2", status=1)
    site.run("-m", "faults_gpu", status=0)


def test_a_required_feature_must_have_been_judged(site):
    site.edit(
        "subsystem.py", '    name="hypot",', '    name="hypot", features=["one", "long words", "none"],'
    )
    site.edit("subsystem.py", "    x, y = call", "    verdict.cover('long words')\n    x, y = call")
    site.edit("test_values.py", "    calls =", "    check.needs('one')\n    calls =")
    site.run("--require=hypot:one", "--require=Hypot:Long-Words", "--require=hypot:none", status=1)
    assert site.outcomes() == {SINGLE: "passed", DOUBLE: "passed", "run.required.hypot.none": "error"}
    assert "hypot:long-words" in site.gpucts("doctor", "--verbose", "--device=cpu", status=0)


def test_a_case_that_judges_next_to_nothing_is_an_error(site):
    site.edit("subsystem.py", "    x, y = call", "    if call['x'].size != 33: return\n    x, y = call")
    assert "at least 10% of its inputs" in site.run("-k", SINGLE, status=1)


def test_a_state_machine_is_shrunk_to_few_steps(site):
    site.write(
        "cases/gpucts_cases/hypot/test_machine.py",
        """
        import numpy as np
        from hypothesis import strategies as st
        from hypothesis.stateful import rule
        from gpucts.check import Examples
        from gpucts.search import Planner
        from gpucts_cases.hypot.subsystem import VALUES

        class Appending(Planner):
            values = ()

            @rule(value=st.integers(0, 1000))
            def append(self, value):
                self.values += (value,)

            def call(self):
                return {"x": np.array(self.values, float), "y": np.ones(len(self.values))}

        def test_machine(check):
            check(VALUES, Appending, Examples(20, 20), steps=30)
        """,
    )
    site.plant(WRONG_ABOVE_900)
    site.run("-k", "machine", status=1)
    saved = json.loads((site.reports / "failures/cpu/hypot.machine.json").read_text())
    assert len(saved["call"]["x"]["array"]) == 1


def test_doctor_fits_a_screen_with_every_shipped_subsystem():
    command = [sys.executable, "-m", "gpucts", "doctor", "--device=cpu"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) <= 20
    assert max(map(len, lines)) <= 100
    rows = {line.split()[0]: line for line in lines if line}
    assert re.search(r"ready +\d+ of \d+", rows["igamma"])
    assert re.search("skipped .* CPU", rows["allocator"])


def test_doctor_shows_versions_and_features_on_request(site):
    assert "torch_commit" not in site.gpucts("doctor", "--device=cpu", status=0)
    output = site.gpucts("doctor", "--verbose", "--device=cpu", status=0)
    assert "torch_commit" in output
    assert "hypot: can check values" in output
    assert "the number of elements" in site.gpucts("doctor", "--facts", status=0)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--device=tpu", "expected auto, cpu"),
        ("--shard=0/2", "I from 1 to N"),
        ("--scale=nan", "above 0"),
        ("--label=../up", "letters, digits"),
        ("--require=hypo", "unknown subsystem 'hypo'"),
        ("--require=hypot:speed", "the features of hypot are none"),
        ("--subsystem=hypo", "unknown subsystem 'hypo'"),
        ("--deadline=30", "a time with its unit"),
        ("--known=absent.toml", "absent.toml: No such file"),
        ("--driver-library=absent.so", "absent.so"),
        ("--report-dir=reference/gpucts_reference/hypot.py", "--report-dir"),
    ],
)
def test_bad_usage_names_its_cause(site, option, cause):
    assert cause in site.gpucts("run", option, status=4)
