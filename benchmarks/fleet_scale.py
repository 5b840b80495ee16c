"""merge, compare and html on 50 devices and 30 nights: CPU time, peak memory and growth.

The reports are made up, at the size of a whole run on a card; every fourth device ran in two shards.
They need about 2 GB in the temporary folder.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from gpucts.record import Axis, CaseResult, ErrorMap, Outcome, RunRecord, WorstError
from gpucts.reports import junit, replays, reportdir

TARGET_SECONDS = 60
TARGET_MIB = 1024
TARGET_GROWTH = 1.25
"""Function calls a report, at twice the devices and nights over once. A noisy machine moves no count."""
COUNTED_SIZES = (8, 7), (16, 14)
SUBSYSTEMS, CASES, DEFECTS, MAPS, MAP_SIDE = 6, 320, 30, 8, 42
STARTED = "2030-01-01T01:00:00+00:00"
SEED = 123456789
# All the commands of a measurement run in one process, whose start is counted.
DRIVER = """
import cProfile, json, sys
from gpucts.cli import main
import gpucts.commands.compare, gpucts.commands.html, gpucts.commands.merge
profile = cProfile.Profile()
if sys.argv[2] == "True":
    profile.enable()
if not all(main(words) in (0, 1) for words in json.loads(sys.argv[1])):
    sys.exit(1)
print(sum(entry.callcount for entry in profile.getstats()), file=sys.stderr)
"""


def made_up_case(name, number, rng):
    case = CaseResult(f"part{number % SUBSYSTEMS}.values.variant{number}.float32", Outcome.PASSED)
    case.seconds, case.examples = round(rng.random(), 3), 200
    case.judged = {"checks": 400, "elements": rng.randrange(10**7)}
    where = f"result[7] = {rng.random()} ({rng.random().hex()}), allowed " + f"{rng.random()}, " * 7
    case.worst = WorstError(rng.random() / 4, where)
    if number < DEFECTS or rng.random() < 0.01:
        known = number < DEFECTS
        case.outcome, case.defect = (Outcome.KNOWN, f"defect-{number}") if known else (Outcome.FAILED, None)
        case.reproducer = f"{'known' if known else 'failures'}/{name}/{case.id}.json"
        case.input, case.cause = f"values, float32\nx {rng.random()}", f"values: wrong q{number % 5}"
        case.replay = [] if known else [case.reproducer]
        case.message = where if known else f"{case.input}\n  {where}\n  {replays.note(case.replay)}"
    return case


def made_up_map(rng):
    edges = tuple(10.0 ** (n - MAP_SIDE // 2) for n in range(MAP_SIDE + 1))
    errors = {f"{x},{y}": round(rng.random(), 3) for x in range(MAP_SIDE) for y in range(MAP_SIDE)}
    known = {cell: f"defect-{n % 7}" for n, cell in enumerate(errors) if n % 9 == 0}
    return ErrorMap(Axis("a", edges), Axis("x", edges), errors, known)


def write_shards(folder, device, nights):
    """Three different runs of the device take turns, so that each night has changes."""
    shards = 2 if device % 4 == 0 else 1
    for turn in range(3):
        rng = random.Random(f"{device} {turn}")
        for shard in range(1, shards + 1):
            record = RunRecord(("cuda-0", "rocm-0")[device % 2], f"host{device}", STARTED, 1, "nightly", SEED)
            record.shard = (shard, shards) if shards > 1 else None
            record.environment = {"card": f"model {device % 4}"} | {f"key{n}": "value" * 4 for n in range(25)}
            record.cases = [made_up_case(record.name, n, rng) for n in range(shard - 1, CASES, shards)]
            record.maps = {f"map {n // 4}, type {n % 4}": made_up_map(rng) for n in range(MAPS)}
            text, xml = record.to_json(), junit.render(record)
            for night in range(turn, nights, 3):
                place = folder / f"night{night}/shard{shard}"
                for kind in reportdir.REPRODUCER_FOLDERS:
                    (place / kind / record.name).mkdir(parents=True)
                dated = text.replace("2030-01-01", f"2030-{night // 28 + 1:02}-{night % 28 + 1:02}")
                reportdir.record_path(place, record.name).write_text(dated.replace(str(SEED), str(night), 1))
                reportdir.junit_path(place, record.name).write_bytes(xml)
                for saved in filter(None, (case.reproducer for case in record.cases)):
                    (place / saved).write_text(" " * 1500)


def measure(commands, counted):
    words = json.dumps([list(map(str, command)) for command in commands])
    process = subprocess.Popen(
        [sys.executable, "-c", DRIVER, words, str(counted)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    calls = process.stderr.read()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{commands[0][0]} failed: {calls.decode()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, int(calls)


def fleet(devices, nights, counted=False):
    with tempfile.TemporaryDirectory(prefix="gpucts-bench-") as scratch:
        folder = Path(scratch)
        for device in range(devices):
            write_shards(folder, device, nights)
        merged = [folder / f"night{night}/merged" for night in range(nights)]
        commands = {
            "merge": [["merge", *night.parent.glob("shard*"), "-o", night] for night in merged],
            "compare": [["compare", *pair, "--markdown", folder / "a.md"] for pair in pairwise(merged)],
            "html": [["html", *merged, "-o", folder / "page.html"]],
        }
        figures = {name: measure(each, counted) for name, each in commands.items()}
        sizes = [next(merged[0].glob(pattern)).stat().st_size / 1000 for pattern in ("run-*", "junit-*")]
        print(
            f"{devices} devices, {nights} nights: record {sizes[0]:.0f} kB, JUnit {sizes[1]:.0f} kB,",
            end=" ",
        )
        print(f"page {(folder / 'page.html').stat().st_size / 1e6:.1f} MB")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=50)
    parser.add_argument("--nights", type=int, default=30)
    size = parser.parse_args()
    small, large = (fleet(*each, counted=True) for each in COUNTED_SIZES)
    full = fleet(size.devices, size.nights)
    met = True
    for command, (seconds, mib, _) in full.items():
        growth = large[command][2] / small[command][2] / 4
        good = seconds <= TARGET_SECONDS and mib <= TARGET_MIB and growth <= TARGET_GROWTH
        met &= good
        print(
            f"{command:8} {seconds:5.1f} s of CPU (target {TARGET_SECONDS}), "
            f"{mib:4.0f} MiB (target {TARGET_MIB}), "
            f"calls a report {growth:.2f} times those at a quarter of the size (target {TARGET_GROWTH})"
            f"{'' if good else '  MISSED'}"
        )
    return not met


if __name__ == "__main__":
    sys.exit(main())
