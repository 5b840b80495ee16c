"""How much of a --duration a run uses, and whether its memory stays flat in a run ten times as long."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

LEAST_SHARE, MOST_GROWTH = 0.9, 1.25


def peaks(folder):
    """The high-water marks, in MiB, of the run's processes."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if f"TMPDIR={folder}\0".encode() in (process / "environ").read_bytes():
                found[process.name] = (
                    int((process / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024
                )
    return found


def timed(seconds, options):
    with tempfile.TemporaryDirectory() as folder:
        command = ["env", f"TMPDIR={folder}", sys.executable, "-m", "gpucts", "run", f"--duration={seconds}s"]
        began, seen = time.monotonic(), {}
        run = subprocess.Popen(
            [*command, f"--report-dir={folder}/reports", *options], stdout=subprocess.DEVNULL
        )
        while run.poll() is None:
            seen |= peaks(folder)
            with suppress(subprocess.TimeoutExpired):
                run.wait(1)
        share = (time.monotonic() - began) / seconds
        records = [json.loads(path.read_text()) for path in Path(folder).glob("reports/run-*.json")]
    examples = sum(case["examples"] for record in records for case in record["cases"])
    own, largest = seen[str(run.pid)], max(seen.values())
    print(
        f"--duration {seconds}s: exit {run.returncode}, {share:.1%} of the time, {examples:,} examples; "
        f"{own:.0f} MiB in the controller, {largest:.0f} MiB in the largest process"
    )
    return not run.returncode and LEAST_SHARE <= share <= 1, own, largest


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to gpucts run.")
    parser.add_argument("--seconds", type=int, default=45, help="of the shorter run")
    known, options = parser.parse_known_args()
    options = options or ["--subsystem=igamma", "--subsystem=vmm", "-n2"]
    (short_met, *short), (long_met, *long) = timed(known.seconds, options), timed(10 * known.seconds, options)
    growth = max(late / early for early, late in zip(short, long, strict=True))
    print(f"memory grew {growth:.2f} times (target {MOST_GROWTH})")
    return not (short_met and long_met and growth <= MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
