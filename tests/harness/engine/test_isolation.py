"""Crashes, hangs, flakes and interruptions, with real processes."""

import json
import os
import re
import signal
from collections import Counter

import pytest
from lxml import etree

SINGLE, DOUBLE = "hypot.values.float32", "hypot.values.float64"
TRIGGER = "x.dtype == torch.float32 and (x > 900).any()"
HANG = "pathlib.Path('hanging').touch(); signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(600)"  # noqa: E501


def saved_x(site, case):
    return json.loads((site.reports / site.results()[case]["reproducer"]).read_text())["call"]["x"]["array"]


@pytest.mark.parametrize(
    ("action", "ending"),
    [("ctypes.string_at(0)", "SIGSEGV"), ("os.abort()", "SIGABRT"), ("os._exit(0)", "exited with status 0")],
)
def test_a_crash_is_shrunk_and_the_other_cases_run(site, action, ending):
    site.plant(f"if {TRIGGER}: print('last \\x1b[31mwords'); {action}")
    assert "\x1b" not in site.run(status=1)
    assert site.outcomes() == {SINGLE: "crashed", DOUBLE: "passed"}
    (x,) = saved_x(site, SINGLE)
    assert x > 900
    error = etree.parse(site.reports / "junit-cpu.xml").find(".//error")
    assert ending in error.get("message")
    assert "last \\x1b[31mwords" in error.text
    assert site.processes() == []


def test_a_hang_that_blocks_signals_is_shrunk_and_its_children_die(site):
    site.plant(f"if {TRIGGER}: os.fork(); {HANG}")
    site.run("--call-timeout=1.5", "--shrink-timeout=5", status=1)
    assert site.outcomes() == {SINGLE: "hung", DOUBLE: "passed"}
    assert len(saved_x(site, SINGLE)) < 32
    assert site.processes() == []


def test_an_exception_is_a_failure(site):
    site.plant(f"if {TRIGGER}: raise RuntimeError('no kernel image')")
    site.run(status=1)
    assert site.outcomes()[SINGLE] == "failed"
    assert "RuntimeError: no kernel image" in site.results()[SINGLE]["message"]


def test_a_failure_seen_once_is_flaky(site):
    site.plant("if not os.path.exists('seen'): pathlib.Path('seen').touch(); result += 1")
    site.run(status=1)
    assert site.outcomes() == {SINGLE: "flaky", DOUBLE: "passed"}
    assert re.search(r"failed in 1 of \d+ runs", site.results()[SINGLE]["message"])
    assert len(saved_x(site, SINGLE)) == 32
    assert etree.parse(site.reports / "junit-cpu.xml").find(".//failure").get("type") == "flaky"


def test_the_run_outlives_its_fork_server(site):
    site.plant(
        "if not os.path.exists('seen'): pathlib.Path('seen').touch(); os.kill(os.getppid(), 9); time.sleep(9)"
    )
    site.run(status=1)
    assert site.outcomes() == {SINGLE: "flaky", DOUBLE: "passed"}


@pytest.mark.parametrize(
    ("stop", "send", "options"),
    [
        (signal.SIGINT, os.killpg, []),
        (signal.SIGTERM, os.kill, []),
        (signal.SIGINT, os.killpg, ["-n2"]),
        (signal.SIGTERM, os.kill, ["-n2"]),
        (signal.SIGKILL, os.kill, []),
    ],
    ids=["ctrl-c", "sigterm", "ctrl-c-xdist", "sigterm-xdist", "sigkill"],
)
def test_an_interrupted_run_leaves_true_reports_and_no_process(site, junit_schema, stop, send, options):
    site.plant(f"if x.dtype == torch.float64: {HANG}")
    process = site.start("run", "--device=cpu", *options)
    site.wait_for((site.folder / "hanging").exists)
    send(process.pid, stop)
    output, _ = process.communicate(timeout=120)
    if stop == signal.SIGKILL:
        site.wait_for(lambda: not site.processes())
        assert site.outcomes()["run.finished"] == "error"
    else:
        assert process.returncode == 2, output
        assert site.processes() == []
        assert options or site.outcomes()[SINGLE] == "passed"
    assert site.outcomes()[DOUBLE] == "not_run"
    report = etree.parse(site.reports / "junit-cpu.xml")
    junit_schema.assertValid(report)
    assert report.find(f".//testcase[@name='{DOUBLE}']/error") is not None


def test_confirming_must_see_the_same_failure(site):
    site.plant(
        "if os.path.exists('seen'): raise KeyError\npathlib.Path('seen').touch(); raise RuntimeError('once')"
    )
    site.run("-k", SINGLE, status=1)
    assert site.outcomes() == {SINGLE: "flaky"}
    assert re.search(
        r"(?s)once.*failed in 1 of \d+ runs, and in another way", site.results()[SINGLE]["message"]
    )


MANY_CASES = """
import pytest
from gpucts_cases.hypot.test_values import VALUES, points

@pytest.mark.parametrize("number", range(20))
def test_many(check, number):
    check(VALUES, fixed=[points("float32", 1, number)])
"""


def test_a_device_that_breaks_is_one_error_and_no_case_is_blamed(site):
    site.write("cases/gpucts_cases/hypot/test_many.py", MANY_CASES)
    site.plant("pathlib.Path('broken').touch(); os.abort()")
    with (site.folder / "fault.py").open("a") as fault:
        fault.write("  ones = torch.ones\n")
        fault.write(
            "  torch.ones = lambda *a, **k: os.abort() if os.path.exists('broken') else ones(*a, **k)\n"
        )
    site.run("-n2", status=1)
    assert {case: outcome for case, outcome in site.outcomes().items() if outcome != "skipped"} == {
        "run.device": "error"
    }
    assert "cannot run a trivial operation" in site.results()["run.device"]["message"]


def test_a_subsystem_that_no_longer_answers_is_given_up(site):
    site.write("cases/gpucts_cases/hypot/test_many.py", MANY_CASES)
    site.plant("time.sleep(600)")
    site.run("--call-timeout=0.5", "--shrink-timeout=0", status=1)
    assert Counter(site.outcomes().values()) == {"hung": 2, "skipped": 20, "error": 1}
    assert "hung on 4 inputs in a row" in site.results()["run.device.hypot"]["message"]


def test_a_subsystem_that_still_answers_is_not_given_up(site):
    site.write("cases/gpucts_cases/hypot/test_many.py", MANY_CASES.replace("range(20)", "range(7)"))
    site.edit("subsystem.py", "ask_cpu=True", "operation=lambda call: 'hypot'")
    site.plant(
        "if os.path.exists('first') and x.tolist() != eval(open('first').read()): time.sleep(600)\n"
        "open('first', 'w').write(str(x.tolist()))"
    )
    site.run("-n0", "-k", "many", "--call-timeout=2", "--shrink-timeout=0", status=1)
    assert Counter(site.outcomes().values()) == {"passed": 1, "hung": 6}
    messages = [result["message"] for result in site.results().values()]
    assert sum("stuck at the same line as an earlier hang" in message for message in messages) == 5


def test_a_worker_that_lacks_a_feature_serves_the_next_case(site):
    site.edit("device.py", "import torch", "import os\nimport torch")
    noting = "print(os.getpid(), file=open('workers', 'a'))"
    lacking = (
        "host.cannot['single'] = 'none here'; host.need(*['single'] * (call['x'].dtype == torch.float32))"
    )
    site.edit("device.py", "    return {", f"    {noting}\n    {lacking}\n    return {{")
    site.run(status=0)
    assert site.outcomes() == {SINGLE: "skipped", DOUBLE: "passed"}
    assert len({*(site.folder / "workers").read_text().split()}) == 1
