import fcntl
import os
import select
import shlex
import shutil
import subprocess
import sys
import termios
from contextlib import closing, suppress

import pytest

from gpucts.engine.foreground import Foreground, parse_wrapper
from gpucts.engine.pool import WorkerFailure, Workers
from gpucts.errors import BadInput
from gpucts.host import Host
from gpucts.listing import Listing
from gpucts.workers import WorkerSpec

SAVED = "reports/failures/cpu/hypot.values.float32.json"
PLANTED = """
import ctypes, os

def look(call, host):
    return {"watched": os.environ.get("WATCHED")}

def crash(*_):
    ctypes.string_at(1)

def crash_in_a_second_process(call, host):
    return {"status": host.spawn(crash).join()}
"""


class Terminal:
    """gpucts with a pseudo-terminal as its controlling terminal."""

    def __init__(self, site, *words):
        self._fd, theirs = os.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "gpucts", *words],
            cwd=site.folder,
            env=site.environment,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)

    def answer(self, expected, keys=""):
        seen = ""
        with suppress(OSError):
            while expected not in seen and select.select([self._fd], [], [], 120)[0]:
                seen += os.read(self._fd, 4096).decode(errors="replace")
        assert expected in seen, seen
        os.write(self._fd, keys.encode())


def test_the_worker_has_the_terminal(site):
    site.plant('print("in the kernel"); breakpoint(); result = result + 1')
    site.run("hypot.values.float32", "--no-known", "--shrink-timeout=0", status=1)
    assert "hang" not in site.results()["hypot.values.float32"]["message"]  # a run passes over breakpoint()
    terminal = Terminal(site, "replay", SAVED, "--foreground", "--call-timeout=0.001")
    terminal.answer("in the kernel", "p x.dtype\n")
    terminal.answer("torch.float32", "q\n")
    assert terminal.process.wait(60) == 2
    assert site.processes() == []


@pytest.fixture
def gdb():
    if not shutil.which("gdb"):
        pytest.skip("needs gdb")
    return ["gdb", "-nx", "-readnever", "-batch", "-ex", "run", "-ex", "bt"]


@pytest.fixture
def replay(tmp_path, monkeypatch, capfd):
    """Runs a function of PLANTED in the foreground. It needs no torch."""
    (tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.syspath_prepend(tmp_path)

    def replay(function, wrapper):
        with closing(Workers(scratch=tmp_path)) as workers:
            foreground = Foreground(workers, parse_wrapper(shlex.join(wrapper)))
            try:
                seen = foreground.run(f"planted:{function}", {}, Host("cpu"), WorkerSpec(), False, 1)
            except WorkerFailure as failure:
                seen = failure.kind
        return seen, foreground.complaint, capfd.readouterr().out

    return replay


@pytest.mark.parametrize("function", ["crash", "crash_in_a_second_process"])
def test_gdb_stops_in_the_process_that_crashes(replay, gdb, function):
    *_, printed = replay(function, gdb)
    assert "received signal SIGSEGV" in printed
    assert "#1 " in printed


def test_gdb_stops_at_a_scripts_crash(gdb, tmp_path):
    listing = Listing({}, None, "crash", None, Host("cpu"), None, lines=["ctypes.string_at(1)"])
    (script := tmp_path / "saved.py").write_text(listing.source("a crash", 60))
    assert subprocess.run([sys.executable, script]).returncode == 1
    assert (
        "#1 "
        in subprocess.run([*gdb, "--args", sys.executable, script], capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize(("status", "complaint"), [(0, ""), (3, "sh exited with status 3")])
def test_a_sanitizers_finding_counts_although_the_result_is_right(replay, status, complaint):
    sanitizer = ["WATCHED=yes", "sh", "-c", f'"$@"; exit {status}', "sh"]
    assert replay("look", sanitizer)[:2] == ({"watched": "yes"}, complaint)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(" ", "needs a command"), ("sh '", "quotation"), ("A=1 no-such", "no program no-such")],
)
def test_a_bad_wrapper_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_wrapper(text)
