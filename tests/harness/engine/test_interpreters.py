"""--python, and the one error for an interpreter or a host that cannot run the cases."""

import importlib.util
import resource
import shutil
import signal
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path

import pytest

from gpucts.devices import Device
from gpucts.engine import interpreter, limits
from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.errors import BadInput

GIB = 2**30
HANG = "import ctypes, pathlib\npathlib.Path({!r}).touch()\nctypes.PyDLL(None).sleep(600)"


def environment(folder, torch=None):
    """An empty venv, with this source as its torch."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    if torch is not None:
        (packages / "torch.py").write_text(torch)
    return folder / "bin/python", packages


def inventory(python, seconds=60):
    with closing(Workers(python=str(python))) as workers:
        workers.start_seconds = seconds
        return take_inventory(workers, [Request("cpu")], None)


def test_workers_run_in_the_named_interpreter_which_sees_and_gets_nothing_of_ours(site):
    python, packages = environment(site.folder / "the user's env")
    for name in ("torch", "torchgen"):
        (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    shutil.copy(importlib.util.find_spec("typing_extensions").origin, packages)
    before = sorted(packages.iterdir())
    site.write("torch/__init__.py", "raise ImportError('a checkout in the current folder')")
    site.plant(
        "import importlib.util as u\n"
        "assert not any(map(u.find_spec, ['numpy', 'pytest', 'msgspec', 'wire']))\n"
        "if x.dtype == torch.float64: result += 1"
    )
    output = site.run(f"--python={python.parents[1]}", "-n2", status=1)
    assert site.outcomes() == {"hypot.values.float32": "passed", "hypot.values.float64": "failed"}
    assert site.record()["environment"]["interpreter"] == str(python)
    assert sorted(packages.iterdir()) == before
    replay = next(line for line in output.splitlines() if "replay: gpucts" in line).partition("gpucts")[2]
    command = f"{sys.executable} -m gpucts {replay}"
    again = subprocess.run(command, shell=True, cwd=site.folder, env=site.environment, capture_output=True)
    assert b"length[0]" in again.stdout


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (None, "there is no such program"),
        ("", "not a working Python interpreter .Exec format"),
        ("#!/bin/sh\necho hello >&2", "(?s)not a working Python interpreter.*hello"),
        ("#!/bin/sh\necho python 3.9", "it is python 3.9.*3.10 or later"),
    ],
)
def test_a_path_that_is_no_interpreter_is_refused(tmp_path, program, cause):
    if program is not None:
        (tmp_path / "python").write_text(program)
        (tmp_path / "python").chmod(0o755)
    with pytest.raises(BadInput, match=cause):
        interpreter.find(str(tmp_path / "python"))


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        (None, "has no torch.*--python"),
        ("import absent", "fails on import.*import torch.*No module named 'absent'"),
        ("import ctypes; ctypes.string_at(0)", "fails on import.*SIGSEGV"),
        ("raise SystemExit(3)", "fails on import.*status 3"),
        ("__version__ = '2.0.1+cu118'", r"torch 2.0.1\+cu118, which is too old.*2.1 or later"),
    ],
)
def test_an_unusable_torch_is_one_error(tmp_path, torch, cause):
    with pytest.raises(BadInput, match=cause):
        inventory(environment(tmp_path, torch)[0])


def test_an_import_that_hangs_says_where(tmp_path):
    with pytest.raises(BadInput, match=r'(?s)hangs on import.*torch.py", line 3'):
        inventory(environment(tmp_path, HANG.format(str(tmp_path / "hanging")))[0], seconds=3)


def test_a_run_killed_during_a_hung_import_leaves_no_process_and_no_folder(site):
    python, _ = environment(site.folder / "env", HANG.format("hanging"))
    site.environment["TMPDIR"] = str(temporary := site.write("tmp/.keep", "").parent)
    with site.start("run", "--device=cpu", f"--python={python}") as run:
        site.wait_for((site.folder / "hanging").exists)
        site.wait_for((site.folder / "reports/run-cpu.json").exists)
        run.send_signal(signal.SIGKILL)
    site.wait_for(lambda: not site.processes())
    assert [path.name for path in temporary.iterdir()] == [".keep"]
    assert site.outcomes() == {"run.started": "error"}


def test_the_deadline_holds_during_a_hung_import(site):
    python, _ = environment(site.folder / "env", HANG.format("hanging"))
    site.run(f"--python={python}", "--deadline=4s", status=1)
    assert "deadline" in site.results()["run.started"]["message"]


def test_doctor_says_what_the_run_says(site):
    python, _ = environment(site.folder / "env")
    said = site.gpucts("doctor", f"--python={python}", status=4).removeprefix("gpucts: ").strip()
    assert said in site.run(f"--python={python}", status=4)
    assert site.results()["run.started"]["message"] == said


@pytest.mark.parametrize(
    ("limit", "value", "with_gpu", "remedy"),
    [
        (resource.RLIMIT_NOFILE, 64, False, "open files is 64.*ulimit -n 512"),
        (resource.RLIMIT_AS, 2 * GIB, False, "address space is 2 GiB.*ulimit -v"),
        (resource.RLIMIT_AS, 64 * GIB, True, "address space is 64 GiB.*ulimit -v"),
        (resource.RLIMIT_FSIZE, GIB, False, "ulimit -f"),
        (resource.RLIMIT_NPROC, 10, False, "processes and threads.*ulimit -u"),
    ],
)
def test_a_low_limit_is_named_with_its_remedy(monkeypatch, limit, value, with_gpu, remedy):
    monkeypatch.setattr(resource, "getrlimit", lambda asked: (value if asked == limit else -1,) * 2)
    monkeypatch.setattr("os.getuid", lambda: 54321)
    with pytest.raises(BadInput, match=remedy):
        limits.require_limits(with_gpu)


@pytest.mark.parametrize(
    ("files", "cases", "cause"),
    [
        ({}, 14, "the host"),
        ({"job/memory.max": "max", "memory.max": 2 * GIB, "memory.stat": "anon 0"}, 2, "docker run --memory"),
        ({"job/pids.max": 20, "job/pids.current": 2}, 0, "--pids-limit"),
    ],
)
def test_control_groups_bound_the_cases_at_a_time(tmp_path, monkeypatch, files, cases, cause):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    made_up = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    made_up |= {"proc/self/cgroup": "0::/job", "proc/meminfo": f"MemAvailable: {8 * 2**20} kB"}
    for name, content in made_up.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    fit = limits.host_fit(False, tmp_path)
    assert (fit.cases, cause in fit.reason) == (cases, True)


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/job", {"job/cpu.max": "max 100000"}, 64),
        ("0::/job", {"job/cpu.max": "max 100000", "cpu.max": "250000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": 400, "cpu,cpuacct/cpu.cfs_period_us": 100}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_a_cpu_quota_bounds_the_cores(tmp_path, monkeypatch, group, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    made_up = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (made_up | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert limits.cores(tmp_path) == cores


def test_a_card_holds_as_many_cases_as_their_contexts_fit():
    def card(gib):
        return Device("cuda", room=gib * GIB, context_bytes=GIB // 2)

    assert [limits.gpu_fit([card(gib)], 1).cases for gib in (1, 7, 79)] == [1, 3, 39]
    assert limits.gpu_fit([card(7), card(7), Device("cpu")], 1).cases == 6
