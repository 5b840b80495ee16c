"""Runs the templates' own shell scripts for two nights on the CPU. The CI servers themselves are not run."""

import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from gpucts.subsystem import cases_folder

TEMPLATES = Path(__file__).resolve().parents[2] / "examples/ci"


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint (conda-forge has it)")
    linted = subprocess.run(["actionlint", TEMPLATES / "github-actions.yml"], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml", "Jenkinsfile"])
def test_each_template_requires_every_subsystem(name):
    required = re.search(r"REQUIRED(?::| =) '?([\w ]+)", (TEMPLATES / name).read_text())[1].split()
    assert sorted(required) == sorted(path.parent.name for path in cases_folder().glob("*/known.toml"))


class Runner:
    """A workspace whose torch.hypot is wrong. Its gpucts runs few examples, in one process."""

    def __init__(self, site):
        site.plant("result = result + 1")
        self.site, self.folder = site, site.folder / "workspace"
        self.variables = {"LABEL": "box", "DEVICE": "cpu", "REQUIRED": "hypot", "SHARD": "1", "SHARDS": "1"}
        site.write(
            "workspace/.venv/bin/gpucts",
            f"""\
            #!/bin/sh
            [ "$1" != run ] || set -- "$@" -n 0 --scale=0.01 --shrink-timeout=0
            exec {sys.executable} -m gpucts "$@"
            """,
        ).chmod(0o755)

    def begin_night(self, seed, last_night=None):
        self.variables["SEED"] = str(seed)
        kept = (self.folder / last_night).rename(self.site.folder / "kept") if last_night else None
        for path in self.folder.glob("[!.]*/"):
            shutil.rmtree(path)
        if kept:
            kept.rename(self.folder / "last-night")

    def shell(self, script, status=0, **variables):
        environment = self.site.environment | self.variables | variables
        done = subprocess.run(
            ["sh", "-ec", script], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def plant_older_reproducer(self):
        """One that tonight's search will not find again."""
        folder = self.folder / "last-night/failures/box-cpu"
        shutil.copy(folder / "hypot.values.float32.json", folder / "hypot.older.json")

    def check_second_night(self, compared):
        assert "Still failing: 2, from 1 cause" in compared
        assert "replay: gpucts replay tonight/failures/box-cpu/hypot.values.float32.json" in compared
        assert (self.folder / "tonight/failures/box-cpu/hypot.older.json").exists()
        assert 'id="trend"' in (self.folder / "tonight/report.html").read_text()
        assert '<property name="seed" value="2"' in (self.folder / "tonight/junit-box-cpu.xml").read_text()

    def first_night(self, test, report):
        self.shell(test, status=1)
        assert "no earlier night" in self.shell(report)

    def second_night(self, test, report):
        self.plant_older_reproducer()
        printed = self.shell(test, status=1)
        assert printed.index("FAILED hypot.values.float32") < printed.index("test session starts")
        self.check_second_night(self.shell(report))


@pytest.fixture
def runner(site):
    return Runner(site)


def test_github_actions(runner):
    jobs = yaml.safe_load((TEMPLATES / "github-actions.yml").read_text())["jobs"]
    steps = {s["name"]: s["run"] for job in jobs.values() for s in job["steps"] if "run" in s}
    summary = runner.site.folder / "summary.md"
    runner.variables["GITHUB_STEP_SUMMARY"] = str(summary)
    for night, shards in ((1, "1"), (2, "12")):
        runner.begin_night(night, last_night="tonight" if night == 2 else None)
        if night == 2:
            runner.plant_older_reproducer()
        runner.shell(steps["Replay last night's failures"], status=night - 1)
        for shard in shards:
            runner.shell(steps["Run"], status=1, SHARD=shard, SHARDS=shards[-1])
            if (night, shard) == (2, "1"):
                runner.shell(steps["Keep the reproducers for tomorrow while one still fails"])
            os.renames(runner.folder / "reports", runner.folder / f"shards/shard-box-{shard}")
        runner.shell(steps["Merge"])
        runner.shell(steps["Compare with last night"])
        assert ("no earlier night" in summary.read_text()) == (night == 1)
    runner.check_second_night(summary.read_text())


class PackageRegistry(BaseHTTPRequestHandler):
    """A stand-in for GitLab's, which serves the file that was last uploaded."""

    def do_PUT(self):
        self.server.files[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()

    def do_GET(self):
        self.send_response(200 if self.path in self.server.files else 404)
        self.end_headers()
        self.wfile.write(self.server.files.get(self.path, b""))


@pytest.fixture
def registry():
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    with HTTPServer(("127.0.0.1", 0), PackageRegistry) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/reports.tar.gz"
        server.shutdown()


def test_gitlab_ci(runner, registry):
    jobs = yaml.safe_load((TEMPLATES / "gitlab-ci.yml").read_text())
    fetch, test, report = ("\n".join(jobs[name]["script"]) for name in jobs["stages"])
    runner.variables |= {"BASELINE": registry, "CI_JOB_TOKEN": "made-up", "no_proxy": "127.0.0.1"}
    runner.begin_night(1)
    assert "no earlier night" in runner.shell(fetch)
    runner.first_night(test, report)
    runner.begin_night(2)
    runner.shell(fetch)
    runner.second_night(test, report)


def test_jenkins(runner):
    test, report = re.findall(r"sh '''(.*?)'''", (TEMPLATES / "Jenkinsfile").read_text(), re.DOTALL)
    assert "\\" not in test + report  # Groovy would take it for an escape
    runner.begin_night(1)
    runner.first_night(test, report)
    runner.begin_night(2, last_night="last-night")
    runner.second_night(test, report)
