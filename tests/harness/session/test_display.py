import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile

from gpucts.cli import main


def test_the_help_is_ours_and_short(capsys):
    assert main(["run", "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 80
    assert {"--duration", "--python", "-k", "-n"} <= {line.split()[0] for line in lines if line}


def test_a_log_gets_plain_lines_with_the_failures_by_cause_and_one_last_line(site):
    site.plant("raise RuntimeError('[bold]no\\x1b[2J kernel 7')")
    output = site.run("-k", "values", "--shrink-timeout=0", status=1)
    assert not re.search("\x1b|configfile|xfailed|rootdir", output)
    assert "FAILED hypot.values.float32 on cpu" in output
    assert output.count("[bold]no\\x1b[2J kernel N (2 cases)") == 1
    assert output.splitlines()[-1] == (
        "RED: 2 failures from 1 cause, 0 passed, 0 known defects. Not covered: what was not selected. "
        "Next: gpucts replay reports/failures/cpu/hypot.values.float32.json"
    )
    site.mend()
    assert "rootdir" in site.run("-v", status=0)


def test_a_terminal_gets_live_progress_with_the_time_left(site):
    site.plant("time.sleep(0.05)")
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in site.environment.items() if "COLOR" not in name}
    command = [sys.executable, "-m", "gpucts", "run", "--device=cpu"]
    process = subprocess.Popen(command, cwd=site.folder, env=environment | {"TERM": "xterm"}, stdout=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert re.search(rb"cpu .*\d of \d cases, 0 failed, about 0:00:\d\d left", shown)
    assert b"\x1b[2K" in shown
    assert b"GREEN: " in shown.splitlines()[-1]


def test_the_first_failure_is_shown_while_it_is_still_being_shrunk(site):
    site.plant(
        "if os.path.exists('found'):\n"
        "    while not os.path.exists('seen'): time.sleep(0.05)\n"
        "pathlib.Path('found').touch(); result += 1"
    )
    process = site.start("run", "--device=cpu", "-n1", "-k", "values", "--call-timeout=100")
    shown = "".join(takewhile(lambda line: "as found" not in line, process.stdout))
    assert "First failure: hypot.values.float" in shown
    assert "allowed" in shown
    assert "FAILED" not in shown
    site.write("seen", "")
    later = process.stdout.read()
    assert process.wait() == 1
    assert later.count("Diagnosis: ") == 1
    assert later.index("replay: gpucts replay") < later.rindex("FAILED ")
