"""Typos, second runs, kills, deadlines and full disks leave the reports true, and the user's files alone."""

import signal
import subprocess
import sys

import pytest
from lxml import etree

SINGLE, DOUBLE = "hypot.values.float32", "hypot.values.float64"
HANG = "if x.dtype == torch.float64: pathlib.Path('hanging').touch(); time.sleep(600)"


def test_typos_displace_no_real_run_and_a_users_files_stay(site):
    site.plant("if x.dtype == torch.float32: result += 1")
    site.run("--shrink-timeout=0", status=1)
    real = site.record()
    notes = [site.write(f"reports/{place}failures/cpu/mine.json", "mine") for place in ("", "previous/")]
    site.run("--require=hypo", status=4)
    site.gpucts("run", "--device=cdua", status=4)
    assert site.outcomes() == {"run.started": "error"}
    site.run("-k", "hyppot", status=5)
    site.mend()
    site.run(status=0)
    assert site.record("cpu", "previous") == real
    assert {path.name for path in notes[1].parent.iterdir()} == {
        f"{SINGLE}.json",
        f"{SINGLE}.py",
        "mine.json",
    }
    site.run("-k", SINGLE, status=0)
    assert [list(note.parent.iterdir()) for note in notes] == [[note] for note in notes]


def test_a_failure_is_kept_until_its_own_case_has_been_judged_again(site):
    site.plant("if x.dtype == torch.float32: result += 1")
    site.run("--shrink-timeout=0", status=1)
    site.run("-k", DOUBLE, status=0)
    assert "keeps 1 earlier failure" in site.run("-k", DOUBLE, status=0)
    site.edit("test_values.py", "    calls =", "    pytest.skip('not today')\n    calls =")
    site.run("-k", SINGLE, status=1)
    assert SINGLE in site.gpucts("replay", "reports", status=1)
    assert (site.reports / f"failures/cpu/{SINGLE}.py").exists()
    site.mend()
    site.edit("test_values.py", "    pytest.skip('not today')\n", "")
    assert "earlier failure" not in site.run("-k", SINGLE, status=0)
    assert list((site.reports / "failures").iterdir()) == []


@pytest.mark.parametrize("typo", ["--subsytem=hypot", "--scale=much", "--maxfail=x", "-k"])
def test_a_refused_command_line_leaves_no_green_report(site, typo):
    files = [site.write(name, "green") for name in ("night/junit-box-cpu.xml", "own.xml")]
    site.run("--report-dir", "night", "--label=box", "--junitxml=own.xml", typo, status=4)
    for file in files:
        (error,) = etree.parse(file).iter("error")
        assert typo.partition("=")[0] in error.get("message")


@pytest.mark.parametrize(("paths", "replaced"), [([], True), (["cases"], True), (["reference"], False)])
def test_so_it_is_under_plain_pytest_if_it_was_to_run_the_cases(site, paths, replaced):
    site.write("conftest.py", "pytest_plugins = ['gpucts.plugin']")
    report = site.write("reports/junit-cpu.xml", "green")
    command = [sys.executable, "-m", "pytest", "--device=cpu", "--subsytem=hypot", *paths]
    assert subprocess.run(command, cwd=site.folder, env=site.environment, capture_output=True).returncode == 4
    assert ("--subsytem" in report.read_text()) == replaced


def test_a_second_run_is_refused_and_a_kill_keeps_what_had_finished(site):
    site.plant(HANG)
    site.environment["TMPDIR"] = str(temporary := site.write("tmp/.keep", "").parent)
    with site.start("run", "--device=cpu", "-n2", "--junitxml=own.xml") as first:
        try:
            site.wait_for((site.folder / "hanging").exists)
            site.wait_for(lambda: site.outcomes().get(SINGLE) == "passed")
            assert "another run is writing to reports" in site.run("-k", SINGLE, status=4)
            site.run("-k", SINGLE, "--label=other", status=0)
        finally:
            first.send_signal(signal.SIGKILL)
    site.wait_for(lambda: not site.processes())
    assert site.outcomes() == {SINGLE: "passed", DOUBLE: "not_run", "run.finished": "error"}
    assert [path.name for path in temporary.iterdir()] == [".keep"]
    assert (site.reports / ".running-").stat().st_mode & 0o666 == 0o666  # the next run may be another user's
    assert "or was killed" in (site.folder / "own.xml").read_text()
    site.run("-k", SINGLE, status=0)


@pytest.mark.parametrize("options", [[], ["-n2"]], ids=["serial", "xdist"])
def test_the_deadline_ends_a_run_and_what_did_not_run_is_an_error(site, options):
    seconds = site.ample_seconds(*options)
    site.plant(HANG)
    output = site.run(f"--deadline={seconds}s", "--call-timeout=600", *options, status=1)
    assert f"the deadline of {seconds} s" in output
    assert site.outcomes() == {SINGLE: "passed", DOUBLE: "not_run", "run.deadline": "error"}
    site.wait_for(lambda: not site.processes())


def test_the_deadline_ends_a_run_that_ignores_interrupts(site):
    site.write(
        "cases/gpucts_cases/hypot/test_deaf.py",
        """
        import signal, time
        def test_deaf(check):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(600)
        """,
    )
    assert site.run("--deadline=15s", status=1).splitlines()[-1].startswith("RED: ")
    assert site.outcomes()["run.deadline"] == "error"


def test_a_report_that_cannot_be_written_hides_no_diagnosis(site):
    site.write("reports/failures", "in the way, as a full disk would be")
    site.plant("result += 1")
    output = site.run("-k", SINGLE, "--shrink-timeout=0", status=1)
    assert "length[" in output
    assert "INTERNALERROR" not in output
    assert "cannot write" in site.results()["run.reports"]["message"]


def test_a_disk_that_fills_up_is_not_green(site):
    site.write(
        "cases/gpucts_cases/hypot/test_z.py",
        """
        import resource
        from gpucts_cases.hypot.test_values import VALUES, points
        def test_fill(check):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))
            check(VALUES, fixed=[points("float32", 8, 0)])
        """,
    )
    assert "cannot write reports: File too large" in site.run("-s", "-pno:cacheprovider", status=1)
    assert site.outcomes()["run.finished"] == "error"


@pytest.mark.parametrize("option", ["--reruns=2", "--forked"])
def test_plugins_that_would_lose_a_result_are_refused(site, option):
    site.write(
        "cases/other.py",
        """
        def pytest_addoption(parser):
            parser.addoption("--reruns", type=int)
            parser.addoption("--forked", action="store_true")
        """,
    )
    assert f"{option.partition('=')[0]} cannot be used" in site.run("-pother", option, status=4)
