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

from gpucts import __version__, cli
from gpucts.commands import config_file
from gpucts.registry import subsystem_names
from gpucts.session import options

TEMPLATES = Path(__file__).resolve().parents[3] / "examples/ci"


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint (conda-forge has it)")
    linted = subprocess.run(["actionlint", TEMPLATES / "github-actions.yml"], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml", "Jenkinsfile"])
class TestEachTemplate:
    @pytest.fixture
    def text(self, name):
        return (TEMPLATES / name).read_text()

    def test_grants_what_expandable_sharing_needs(self, text):
        assert re.search(r"cap.add.{1,6}SYS_PTRACE", text)

    def test_installs_this_version_and_not_the_repository(self, text):
        assert f"./gpucts-{__version__}-py3-none-any.whl" in text
        assert re.findall(r"pip install ([^\s']+)", text) == ['"$GPUCTS"'] * 2

    def test_ends_its_run_before_the_job_is_killed(self, text):
        job = int(re.search(r"timeout(?:-minutes: |: |\(time: )(\d+)(?:\n|m|, unit: 'MINUTES')", text)[1])
        replay = int(re.search(r"timeout (\d+)m \S+ replay", text)[1])
        assert 5 <= job - replay - int(setting(text, "DURATION").removesuffix("m")) <= 15


def test_the_settings_require_everything_and_fault_no_gpu():
    typed = [f"--config={TEMPLATES / 'gpucts.toml'}"]
    line = config_file.complete(typed, parser := cli._parser_of("run"), cli._all_keys)
    assert not line.problems
    settings = parser.parse_args(line.words)
    assert {*subsystem_names(), "ipc:expandable"} <= {*map(options.requirement, settings.require)}
    assert not settings.allow_gpu_faults


def test_the_workflows_actions_run_on_node_24():
    first = {"checkout": 5, "upload-artifact": 6, "download-artifact": 7, "action-junit-report": 6}
    used = re.findall(r"uses: \w+/(\S+)@v(\d+)", (TEMPLATES / "github-actions.yml").read_text())
    assert {name: int(major) >= first[name] for name, major in used} == dict.fromkeys(first, True)


def test_the_manuals_commands_that_need_torch_name_its_interpreter():
    """After the README's install, gpucts's own interpreter has no torch."""
    texts = [page.read_text() for page in sorted(TEMPLATES.parents[1].glob("docs/*.md"))]
    pages = "".join(text.partition('python = "')[0] for text in texts)  # a gpucts.toml names it from there on
    commands = re.findall(r"gpucts (?:run|replay|draft known) [^`\n#]+", pages)
    assert len(commands) >= 3
    assert [command for command in commands if "--python" not in command] == []


def setting(text, name):
    return re.search(rf"{name}(?::| =) ['\"]?([\w ]+)", text)[1].strip()


class Runner:
    """A workspace whose torch.hypot is wrong. Its gpucts runs few examples, in one process.

    Every case is then red or a witness, so a run leaves the rest of its duration unused.
    """

    def __init__(self, site):
        site.plant("result = result + 1")
        self.site, self.folder = site, site.folder / "workspace"
        self.variables = {"LABEL": "box", "DEVICE": "cpu", "SHARD": "1", "SHARDS": "1"}
        under_test = site.write(
            "under-test/python", f'#!/bin/sh\ntouch "$0.used"\nexec {sys.executable} "$@"\n'
        )
        under_test.chmod(0o755)
        self.variables |= {"DURATION": "160m", "CONFIG": "gpucts.toml"}
        site.write("workspace/gpucts.toml", f'python = "{under_test}"\nrequire = ["hypot"]')
        site.write(
            "workspace/.gpucts/bin/gpucts",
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
        used = self.site.folder / "under-test/python.used"
        assert used.exists() == bool(re.search("gpucts: profile|FAILED|SKIPPED", done.stdout))
        used.unlink(missing_ok=True)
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
        assert printed.index("FAILED hypot.values.float32") < printed.index("gpucts: profile")
        self.check_second_night(self.shell(report))

    def damaged_baseline(self, report):
        shutil.rmtree(self.folder / "tonight")
        (self.folder / "last-night/run-box-cpu.json").write_text("{")
        self.shell(report, status=4)


@pytest.fixture
def runner(site):
    return Runner(site)


def test_github_actions(runner):
    jobs = yaml.safe_load((TEMPLATES / "github-actions.yml").read_text())["jobs"]
    steps = {s["name"]: s["run"] for job in jobs.values() for s in job["steps"] if "run" in s}
    upload, download = (
        next(s["with"] for s in jobs[job]["steps"] if s.get("uses", "").startswith(f"actions/{action}"))
        for job, action in (("test", "upload"), ("report", "download"))
    )
    summary = runner.site.folder / "summary.md"
    runner.variables["GITHUB_STEP_SUMMARY"] = str(summary)
    for night, shards in ((1, "1"), (2, "12")):
        runner.begin_night(night, last_night="tonight" if night == 2 else None)
        if night == 2:
            runner.plant_older_reproducer()
        runner.shell(steps["Replay last night's failures"], status=night - 1)
        for shard in shards:
            runner.shell(steps["Run"], status=1, SHARD=shard, SHARDS=shards[-1])
            runner.shell(steps["Keep last night's reproducers until they all pass"], SHARD=shard)
            os.renames(runner.folder / upload["path"], runner.folder / f"artifacts/shard-box-{shard}")
            shutil.rmtree(runner.folder / "unresolved", ignore_errors=True)
        download_artifacts(
            list(runner.folder.glob(f"artifacts/{download['pattern']}")), runner.folder, download
        )
        runner.shell(steps["Merge"])
        summary.write_text("")  # each step gets an empty one
        runner.shell(steps["Compare with last night"])
        assert ("no earlier night" in summary.read_text()) == (night == 1)
    runner.check_second_night(summary.read_text())


def download_artifacts(artifacts, workspace, inputs):
    """A stand-in for download-artifact, which gives a lone artifact no folder."""
    flat = inputs.get("merge-multiple") or len(artifacts) == 1
    for artifact in artifacts:
        shutil.copytree(
            artifact, workspace / inputs["path"] / ("" if flat else artifact.name), dirs_exist_ok=True
        )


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
        yield server
        server.shutdown()


def test_gitlab_ci(runner, registry):
    jobs = yaml.safe_load((TEMPLATES / "gitlab-ci.yml").read_text())
    fetch, test, report = ("\n".join(jobs[name]["script"]) for name in jobs["stages"])
    baseline = f"http://127.0.0.1:{registry.server_port}/reports.tar.gz"
    runner.variables |= {"BASELINE": baseline, "CI_JOB_TOKEN": "made-up", "no_proxy": "127.0.0.1"}
    runner.begin_night(1)
    assert "no earlier night" in runner.shell(fetch)
    runner.first_night(test, report)
    runner.begin_night(2)
    runner.shell(fetch)
    runner.second_night(test, report)
    registry.files.clear()
    runner.damaged_baseline(report)
    assert registry.files


def test_jenkins(runner):
    test, report = re.findall(r"sh '''(.*?)'''", (TEMPLATES / "Jenkinsfile").read_text(), re.DOTALL)
    assert "\\" not in test + report  # Groovy would take it for an escape
    runner.begin_night(1)
    runner.first_night(test, report)
    runner.begin_night(2, last_night="last-night")
    runner.second_night(test, report)
    runner.damaged_baseline(report)
    assert (runner.folder / "last-night/run-box-cpu.json").read_text() != "{"
