"""Plants each fault of the catalogue, runs its subsystem to the first failure, and says what was caught."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEARCH_PATH = [str(ROOT / folder) for folder in ("mutants/site", "harness", "reference", "cases")]
sys.path[:0] = SEARCH_PATH

from planting import faults_in  # noqa: E402

SMOKE_TARGET = 0.95
# An error of the harness or of a fault's own code is no detection.
DETECTIONS = ("failed", "flaky", "crashed", "hung")
# A fault's own Python code cannot be traced or mapped, which would pass for a detection.
EAGER_CASES = "not (mode. or traced or mapped-in or second-deriv or second_derivatives)"


@dataclass(frozen=True)
class Catch:
    profile: str
    case: str
    seconds: float
    reproducer_bytes: int
    script: str


def hunt(file: Path, name: str, profile: str, options: argparse.Namespace) -> Catch | None:
    fault = faults_in(str(file))[name]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = os.environ | {
        "GPUCTS_FAULT": f"{file}:{name}",
        "PYTHONPATH": os.pathsep.join(filter(None, SEARCH_PATH + inherited)),
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "gpucts",
            "run",
            "-q",
            "-x",
            "-k",
            f"{fault.subsystem or file.stem} and {fault.cases or EAGER_CASES}",
            f"--report-dir={folder}",
        ]
        command += [f"--device={options.device}", f"--profile={profile}", f"--seed={options.seed}"]
        command += ["--call-timeout=20", "--shrink-timeout=3", *options.extra]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if options.verbose or run.returncode not in (0, 1) or "Error in sitecustomize" in run.stderr:
            print(run.stdout, run.stderr)
        for path in Path(folder).glob("run-*.json"):
            record = json.loads(path.read_text())
            for case in record["cases"]:
                if case["outcome"] in DETECTIONS and case["reproducer"]:
                    call = json.loads(Path(folder, case["reproducer"]).read_text())["call"]
                    script = Path(folder, case["reproducer"]).with_suffix(".py").read_text()
                    kind = "full" if script.startswith("# A gpucts reproducer") else "short"
                    kind = "drifted" if "short script did not" in case["message"] else kind
                    return Catch(profile, case["id"], record["seconds"], len(json.dumps(call)), kind)
                if case["id"].startswith("run.missing."):  # a lost feature has no input to save
                    return Catch(profile, case["id"], record["seconds"], 0, "none")
                if case["outcome"] == "error":
                    print(f"{file.stem}.{name} ended in an error, not a detection:\n{case['message']}")
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only faults whose SUBSYSTEM.NAME holds one of these")
    parser.add_argument("--device", default="cpu", help="run the faults written for this kind of device")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth fault")
    parser.add_argument("--jobs", type=int, default=1, help="faults hunted side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--smoke-only", action="store_true", help="never use the nightly profile")
    parser.add_argument("--verbose", action="store_true", help="show each run's output")
    parser.add_argument("--extra", action="append", default=[], metavar="OPTION", help="for gpucts run")
    options = parser.parse_args()
    kinds = [options.device.partition(":")[0]]
    if kinds == ["cuda"] and "GPUCTS_CUDA_BUILD" in os.environ:
        kinds.append("cuda stand-in")
        os.environ["LD_PRELOAD"] = f"libhooks.so:{os.environ['LD_PRELOAD']}"
    if kinds == ["rocm"] and "GPUCTS_ROCM_BUILD" in os.environ:
        without_torch = any(option.startswith("--driver-library") for option in options.extra)
        kinds = ["rocm", "rocm stand-in"] if without_torch else ["rocm bridge"]
        os.environ["LD_PRELOAD"] = f"libfaults.so:{os.environ['LD_PRELOAD']}"
    chosen = [
        (file, name)
        for file in sorted((ROOT / "mutants/faults").glob("*.py"))
        for name, fault in faults_in(str(file)).items()
        if fault.device in kinds and any(part in f"{file.stem}.{name}" for part in options.names or [""])
        if fault.profile == "smoke" or not options.smoke_only
    ][:: options.every]
    if not chosen:
        parser.error("no fault matches")

    def report(fault: tuple[Path, str]) -> Catch | None:
        first = faults_in(str(fault[0]))[fault[1]].profile
        catch = hunt(*fault, first, options)
        if not (catch or options.smoke_only or first == "nightly"):
            catch = hunt(*fault, "nightly", options)
        found = "MISSED"
        if catch:
            found = f"{catch.profile:7} {catch.seconds:6.1f} s {catch.reproducer_bytes:8} B  "
            found += f"{catch.script:7} {catch.case}"
        print(f"{f'{fault[0].stem}.{fault[1]}':60} {found}", flush=True)
        return catch

    with ThreadPoolExecutor(options.jobs) as pool:
        catches = [catch for catch in pool.map(report, chosen) if catch]
    by_smoke = sum(catch.profile == "smoke" for catch in catches)
    print(f"{len(chosen)} faults: smoke caught {by_smoke}, nightly {len(catches) - by_smoke} more")
    return 0 if len(catches) == len(chosen) and by_smoke >= SMOKE_TARGET * len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
