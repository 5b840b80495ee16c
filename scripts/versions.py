"""Runs the smoke profile on releases of torch, on the CPU, and prints which known defect is in which."""

import argparse
import itertools
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from packaging.version import Version

# conda-forge's builds for the CPU take a third of the disk that PyPI's for CUDA do.
FROM_CONDA = (
    "2.1.0 2.1.2 2.3.0 2.3.1 2.4.0 2.4.1 2.5.1 2.6.0 2.7.0 2.7.1 2.8.0 2.9.1 2.10.0 2.12.1 2.13.0 2.14.1"
)
FROM_PYPI = "2.1.1 2.2.0 2.2.1 2.2.2 2.5.0 2.9.0 2.11.0 2.12.0 2.14.0 2.15.0 2.16.0"


def interpreter(release: Version, folder: Path) -> Path:
    prefix = folder.resolve() / str(release)
    python, stamp = prefix / "bin/python", prefix / "installed"
    if not stamp.exists():
        from_conda = str(release) in FROM_CONDA.split()
        oldest, other = release < Version("2.2"), "python>=3.10" if from_conda else "python=3.11"
        packages = ["python=3.10" if oldest else other]
        if from_conda:
            packages.append(f"pytorch={release}=cpu_*")
        create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
        subprocess.run([*create, f"--prefix={prefix}", *packages], check=True)
        if not from_conda:
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--python={python}"]
            subprocess.run([*install, f"torch=={release}"], check=True)
        stamp.touch()
    return python


def table(outcomes: dict[Version, dict[str, str]]) -> str:
    """`outcomes` holds each release's known-defect results. Defects in the same releases share a row."""
    rows = defaultdict(list)
    for defect in sorted({defect for seen in outcomes.values() for defect in seen}):
        states = {release: outcomes[release].get(defect) for release in sorted(outcomes)}
        spans = []
        for state, group in itertools.groupby(states, states.get):
            first, *others = group
            if state not in ("fixed", "passed", "skipped", None):
                span = f"{first} to {others[-1]}" if others else str(first)
                spans.append(span if state == "known" else f"{span} ({state})")
        rows[", ".join(spans) or "none", defect.partition(" ")[0]].append(f"`{defect.partition(' ')[2]}`")
    lines = [f"| {spans} | {name} | {', '.join(ids)} |" for (spans, name), ids in sorted(rows.items())]
    return "\n".join(["| Releases | Subsystem | Defects |", "|---|---|---|", *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", type=Version, help="by default, all since 2.1")
    parser.add_argument("--environments", type=Path, default=Path("build/versions"), metavar="DIR")
    parser.add_argument("--report-dir", type=Path, default=Path("reports/versions"), metavar="DIR")
    parser.add_argument("--extra", action="append", default=[], metavar="OPTION", help="for gpucts run")
    options = parser.parse_args()
    outcomes, red = {}, []
    for release in sorted(options.releases or map(Version, f"{FROM_CONDA} {FROM_PYPI}".split())):
        print(f"== torch {release}", flush=True)
        reports = options.report_dir / str(release)
        (reports / "run-cpu.json").unlink(missing_ok=True)
        run = [sys.executable, "-m", "gpucts", "run", "-q", "--device=cpu", f"--report-dir={reports}"]
        run += [f"--python={interpreter(release, options.environments)}", *options.extra]
        if subprocess.run(run).returncode:
            red.append(str(release))
        for record in reports.glob("run-cpu.json"):
            outcomes[release] = {
                f"{case['id'].partition('.')[0]} {case['defect']}": case["outcome"]
                for case in json.loads(record.read_text())["cases"]
                if case["defect"]
            }
    print(f"\n{table(outcomes)}\n\nRan: {', '.join(map(str, outcomes))}. Red: {', '.join(red) or 'none'}.")
    return int(bool(red))


if __name__ == "__main__":
    sys.exit(main())
