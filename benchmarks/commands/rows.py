"""The rows of the table, by name. Each takes a `Bench`, and returns a `Row`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, partial

import inputs
from bench import RELEASED, ROOT, NotMeasured, on_path, planted
from measuring import Measurement

from gpucts.util.text import counted

ONE_CASE = "segment_reduce.forward.max.float32"
RED = (1,)
EITHER = (0, 1)
MOST_SECONDS_AFTER_IMPORT = 1
MOST_TIMES_GREEN = 5
LEAST_SPEEDUP = 2
MOST_TIMES_ONE_GPU = 1.5
WORST_ESTIMATE = 2
_ESTIMATE = re.compile(r"about (\d+):(\d\d):(\d\d) left")
_LEAST_SECONDS_LEFT = 3
"""Below this, rounding to whole seconds would decide."""

ROWS = {}


@dataclass(frozen=True)
class Row:
    input: str
    measured: Measurement
    comparison: str = ""
    is_met: bool = True


def row(name, **variants):
    """Adds a row, or one for each variant, whose value is passed to the function."""

    def add(function):
        ROWS.update(
            {f"{name}.{key}": partial(_called_with, function, value) for key, value in variants.items()}
        )
        if not variants:
            ROWS[name] = function
        return function

    return add


def _called_with(function, value, bench):
    return function(bench, value)


@row("import")
@cache
def import_torch(bench):
    # Without the interpreter's shutdown, which takes a large part of a second with torch.
    return Row("import torch", bench.command(bench.python, "-c", "import os, torch; os._exit(0)", tries=3))


def _in_edit_loop(bench, name, measured):
    more = measured.seconds - import_torch(bench).measured.seconds
    comparison = f"{more:.2f} s more than importing torch (at most {MOST_SECONDS_AFTER_IMPORT})"
    return Row(name, measured, comparison, more <= MOST_SECONDS_AFTER_IMPORT)


@row("run.small")
def one_case(bench):
    return _in_edit_loop(bench, "one case", bench.run("-k", ONE_CASE, tries=3))


@row("smoke")
@cache
def smoke(bench):
    return Row("the smoke profile", bench.whole_run("--report-dir=smoke"))


@row("smoke.released")
def released(bench):
    if not (source := bench.options.released):
        archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
        if archive.returncode:
            raise NotMeasured(
                f"git has no {RELEASED} here; pass its source with --released", is_failure=False
            )
        (source := bench.folder / "released").mkdir()
        subprocess.run(["tar", "x"], cwd=source, input=archive.stdout, check=True)
    folders = [source.resolve() / name for name in ("harness", "cases", "reference")]
    if not all(folder.is_dir() for folder in folders):
        raise NotMeasured(f"{source} is not the source of gpucts")
    bench.command(sys.executable, "-m", "compileall", "-q", *folders)
    now = smoke(bench).measured
    # That release faults the GPU on purpose unless it is told not to. Today's smoke skips those cases too.
    words = ["-n8", "-m", "not faults_gpu", "--report-dir=before"]
    before = bench.whole_run(*words, environment=on_path(*folders))
    speedup = before.seconds / now.seconds
    comparison = f"smoke is now {speedup:.2f} times as fast (at least {LEAST_SPEEDUP})"
    return Row(f"{RELEASED} with -n 8", before, comparison, speedup >= LEAST_SPEEDUP)


@row("smoke.estimate")
def estimate(bench):
    measured, factors = smoke(bench).measured, []
    for at, piece in measured.output:
        left = measured.seconds - at
        if at >= measured.seconds / 10 and left >= _LEAST_SECONDS_LEFT and (shown := _ESTIMATE.search(piece)):
            hours, minutes, seconds = map(int, shown.groups())
            factors.append(max(3600 * hours + 60 * minutes + seconds, 0.5) / left)
    if not factors:
        raise NotMeasured(
            "the run showed no estimate", is_failure=measured.seconds > 10 * _LEAST_SECONDS_LEFT
        )
    low, high = min(factors), max(factors)
    comparison = f"{low:.2f} to {high:.2f} times the true time left (within a factor of {WORST_ESTIMATE})"
    return Row("that run, after its first tenth", measured, comparison, max(high, 1 / low) <= WORST_ESTIMATE)


@row("red", wrong="wrong", crash="crash", hang="hang")
@cache
def red(bench, fault):
    green = smoke(bench).measured
    measured = bench.whole_run(
        "--call-timeout=5", f"--report-dir={fault}", statuses=RED, environment=planted(fault)
    )
    first = next((at for at, piece in measured.output if "First failure" in piece), None)
    if first is None:
        raise NotMeasured("the run showed no failure")
    times = measured.seconds / green.seconds
    comparison = f"first failure at {first:.0f} s; {times:.2f} times a green run (at most {MOST_TIMES_GREEN})"
    return Row(f"smoke, {fault} in segment_reduce's max", measured, comparison, times <= MOST_TIMES_GREEN)


@row("gpus")
def many_gpus(bench):
    """One process for each GPU, on cases that share a GPU and cases that need it to themselves."""
    cases = ["-k", "vmm.ranges or vmm.two_processes or vmm.card_leaks", "--scale=0.5"]
    found = bench.gpucts("doctor", *bench.target).text
    if len(gpus := re.findall(r"^(?:cuda|rocm):\d+", found, re.MULTILINE)) < 2:
        raise NotMeasured("it needs several GPUs", is_failure=False)

    def run_on(devices):
        words = [f"--python={bench.python}", *(f"--device={each}" for each in devices), f"-n{len(devices)}"]
        return bench.gpucts("run", *words, *cases, environment=planted("slow_gpu"))

    one, every = run_on(gpus[:1]), run_on(gpus)
    times = every.seconds / one.seconds
    comparison = f"{times:.2f} times as long as on one (at most {MOST_TIMES_ONE_GPU})"
    return Row(f"some of vmm on {len(gpus)} slowed GPUs", every, comparison, times <= MOST_TIMES_ONE_GPU)


@row("run.large")
def larger_run(bench):
    return Row("smoke with --scale 4 and another seed", bench.whole_run("--scale=4", "--seed=7"))


@row("pytest", small=False, large=True)
def plain_pytest(bench, is_large):
    words = [f"--config-file={ROOT / 'pyproject.toml'}", "-pno:cacheprovider", ROOT / "cases", *bench.target]
    if is_large:
        processes = f"-n{min(8, len(os.sched_getaffinity(0)))}"
        name, words = f"smoke with {processes}", [*words, processes, *bench.options.run_options]
    else:
        name, words = "one case", [*words, "-k", ONE_CASE]
    return Row(name, bench.command(sys.executable, "-m", "pytest", *words))


def _own_operators(bench):
    return [f"--cases={path}" for path in sorted(bench.made("own", inputs.write_operators, 30).glob("*.py"))]


@row("doctor", small=False, large=True)
def doctor(bench, is_large):
    words = ["--verbose", *_own_operators(bench)] if is_large else []
    return Row(
        "30 more operators" if is_large else "this host", bench.gpucts("doctor", *bench.target, *words)
    )


@row("list", small=False, large=True)
def list_cases(bench, is_large):
    words = _own_operators(bench) if is_large else ["-k", ONE_CASE]
    return Row(
        "all, with 30 more operators" if is_large else "one case", bench.gpucts("list", *words, tries=2)
    )


@row("known", small=False, large=True)
def known(bench, is_large):
    words = ["--known", bench.made("site.toml", inputs.write_known_defects, 5000)] if is_large else []
    return Row(
        "5,000 more defects" if is_large else "the shipped defects", bench.gpucts("known", *words, tries=2)
    )


@cache
def _failure(bench, is_large):
    """Returns the reproducer of a failure: a shrunk one, or one of the large inputs as it was found."""
    words = ["-k", ONE_CASE, *(["--shrink-timeout=0", "--profile=nightly", "--seed=1"] if is_large else [])]
    folder = bench.folder / ("large" if is_large else "small")
    bench.run(*words, f"--report-dir={folder}", statuses=RED, environment=planted("wrong"))
    return max(folder.glob("failures/*/*.json"), key=lambda path: path.stat().st_size)


def _size_of(path):
    return f"a failure of {path.stat().st_size / 1000:,.0f} kB"


@row("replay.small")
def replay_one(bench):
    saved = _failure(bench, False)
    measured = bench.gpucts(
        "replay", saved, *bench.target, statuses=RED, environment=planted("wrong"), tries=3
    )
    return _in_edit_loop(bench, _size_of(saved), measured)


@row("replay.large")
def replay_many(bench):
    red(bench, "wrong")
    count = len([*bench.folder.glob("wrong/failures/*/*.json")])
    return Row(
        f"the {count} failures of a red run, now fixed", bench.gpucts("replay", "wrong", *bench.target)
    )


@row("draft.issue", small=False, large=True)
def draft_issue(bench, is_large):
    saved = _failure(bench, is_large)
    return Row(_size_of(saved), bench.gpucts("draft", "issue", saved))


@row("draft.known", small=False, large=True)
def draft_known(bench, is_large):
    saved = _failure(bench, is_large)
    words = ["draft", "known", saved, "-o", f"drafted-{is_large}.toml", *bench.target]
    measured = bench.gpucts(*words, statuses=EITHER, environment=planted("wrong"))
    return Row(_size_of(saved), measured, "it found no entry" if measured.status else "")


FLEETS = {"small": (1, 2), "large": (50, 30)}
"""Devices and nights. The large one takes about 3 GB in the temporary folder."""


def _shards(bench, fleet, night):
    folder = bench.made(f"fleet-{fleet[0]}", inputs.write_fleet, *fleet)
    return sorted(folder.glob(f"night{night}/shard*"))


@row("merge", **FLEETS)
@cache
def merge(bench, fleet, night=0):
    shards = _shards(bench, fleet, night)
    measured = bench.gpucts("merge", *shards, "-o", shards[0].with_name("merged"), statuses=EITHER)
    return Row(f"a night of {counted(fleet[0], 'device')}", measured)


def _nights(bench, fleet, count):
    for night in range(count):
        if not (merged := _shards(bench, fleet, night)[0].with_name("merged")).exists():
            merge(bench, fleet, night)
        yield merged


@row("compare", **FLEETS)
def compare(bench, fleet):
    measured = bench.gpucts("compare", *_nights(bench, fleet, 2), "--markdown", "changes.md", statuses=EITHER)
    return Row(f"2 nights of {counted(fleet[0], 'device')}", measured)


@row("html", **FLEETS)
def html(bench, fleet):
    measured = bench.gpucts("html", *_nights(bench, fleet, fleet[1]), "-o", "page.html")
    return Row(f"{fleet[1]} nights of {counted(fleet[0], 'device')}", measured)


@row("trace", small=1_000, large=1_000_000)
def trace(bench, events):
    snapshot = bench.made(f"job{events}.pickle", inputs.write_snapshot, events)
    measured = bench.run("--trace", snapshot, "-k", "allocator.trace", "--report-dir=traced", statuses=EITHER)
    records = [json.loads(path.read_text()) for path in bench.folder.glob("traced/run-*.json")]
    if all(record["device"] == "cpu" for record in records):
        return Row(f"{events:,} events, only read: there is no GPU", measured)
    if measured.status:
        raise NotMeasured(f"the run was red\n{measured.text[-2000:]}")
    return Row(f"{events:,} events", measured)


@row("impl", small=["-k", "igamma.values.peak.float32"], large=["--subsystem=igamma", "--scale=10"])
def impl(bench, words):
    (bench.folder / "mine.py").write_text(inputs.OWN_IGAMMA)
    measured = bench.run("--impl=igamma=mine:igamma", *words, statuses=EITHER)
    name = "one case" if "-k" in words else "igamma with --scale 10"
    return Row(name, measured, "the run was red" if measured.status else "")
