import fcntl
import os
import select
import shutil
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from gpucts.engine.foreground import parse_wrapper
from gpucts.errors import BadInput

SAVED = "reports/failures/cpu/hypot.values.float32.json"
GDB = ["gdb", "-nx", "-readnever", "-batch", "-ex", "run", "-ex", "bt", "--args"]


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


def fail_once(site):
    site.run("hypot.values.float32", "--no-known", "--shrink-timeout=0", status=1)


def test_the_worker_has_the_terminal(site):
    site.plant('print("in the kernel"); breakpoint(); result = result + 1')
    fail_once(site)
    assert "hang" not in site.results()["hypot.values.float32"]["message"]  # a run passes over breakpoint()
    terminal = Terminal(site, "replay", SAVED, "--foreground", "--call-timeout=0.001")
    terminal.answer("in the kernel", "p x.dtype\n")
    terminal.answer("torch.float32", "q\n")
    assert terminal.process.wait(60) == 2
    assert site.processes() == []


def test_a_segfault_reaches_a_stack_in_gdb_from_replay_and_from_the_script(site):
    if not shutil.which("gdb"):
        pytest.skip("needs gdb")
    site.plant("ctypes.string_at(1)")
    fail_once(site)
    replayed = site.gpucts("replay", SAVED, "--wrap", " ".join(GDB), status=1)
    script = [*GDB, sys.executable, SAVED.replace(".json", ".py")]
    debugged = subprocess.run(script, cwd=site.folder, env=site.environment, capture_output=True, text=True)
    for printed in replayed, debugged.stdout:
        assert "SIGSEGV" in printed
        assert "#1 " in printed
    assert "FAILED hypot.values.float32" in replayed


@pytest.mark.parametrize(
    ("text", "cause"), [(" ", "needs a command"), ("sh '", "quotation"), ("no-such", "no program")]
)
def test_a_bad_wrapper_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_wrapper(text)
