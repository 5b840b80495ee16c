"""Crashes, hangs, flakes and interruptions, with real processes."""

import json
import os
import re
import signal
import time

import pytest
from lxml import etree

SINGLE, DOUBLE = "hypot.values.float32", "hypot.values.float64"
TRIGGER = "x.dtype == torch.float32 and (x > 900).any()"
HANG = "pathlib.Path('hanging').touch(); signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(600)"  # noqa: E501


def saved_x(site, case):
    return json.loads((site.reports / site.results()[case]["reproducer"]).read_text())["call"]["x"]["array"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("action", "ending"),
    [("ctypes.string_at(0)", "SIGSEGV"), ("os.abort()", "SIGABRT"), ("os._exit(0)", "exited with status 0")],
)
def test_a_crash_is_shrunk_and_the_other_cases_run(site, action, ending):
    site.plant(f"if {TRIGGER}: print('last \\x1b[31mwords'); {action}")
    site.run(status=1)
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
    wait_for((site.folder / "hanging").exists)
    send(process.pid, stop)
    output, _ = process.communicate(timeout=120)
    if stop == signal.SIGKILL:
        wait_for(lambda: not site.processes())
        assert site.outcomes()["run.finished"] == "error"
    else:
        assert process.returncode == 2, output
        assert site.processes() == []
        assert options or site.outcomes()[SINGLE] == "passed"
    assert site.outcomes()[DOUBLE] == "not_run"
    report = etree.parse(site.reports / "junit-cpu.xml")
    junit_schema.assertValid(report)
    assert report.find(f".//testcase[@name='{DOUBLE}']/error") is not None
