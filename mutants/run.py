"""Plants each fault of mutants/faults, runs its subsystem until a case fails, and reports what was caught."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEARCH_PATH = [str(ROOT / folder) for folder in ("mutants/site", "harness", "reference", "cases")]
sys.path[:0] = SEARCH_PATH

from planting import Fault, faults_in  # noqa: E402

from gpucts.diagnosis.evidence import DRIFTED, NOT_REPEATED  # noqa: E402

SMOKE_TARGET = 0.95
# An error in the harness or in a fault's own code does not count as a detection.
DETECTIONS = ("failed", "flaky", "crashed", "hung")
# A fault's own Python code breaks torch.compile and vmap, and takes time. Each would look like a detection.
USUAL_CASES = "not (mode. or traced or mapped-in or second-deriv or second_derivatives or cost.time)"


@dataclass(frozen=True)
class Chosen:
    """A fault, and where it is defined."""

    file: Path
    name: str
    fault: Fault

    @property
    def title(self) -> str:
        return f"{self.file.stem}.{self.name}"


@dataclass(frozen=True)
class Catch:
    """The case that caught a fault."""

    profile: str
    case: str
    seconds: float
    reproducer_bytes: int
    script: str
    """short, full or none. A short one is drifted if it did not reproduce the failure, and unsound if it
    fails without the fault too."""


def gpucts(*arguments: object, fault: str = "", verbose: bool = False) -> subprocess.CompletedProcess[str]:
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, SEARCH_PATH + inherited))}
    if fault:
        environment["GPUCTS_FAULT"] = fault
    command = [sys.executable, "-m", "gpucts", *map(str, arguments)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if verbose or run.returncode not in (0, 1) or "Error in sitecustomize" in run.stderr:
        print(run.stdout, run.stderr)
    return run


def run_with_fault(chosen: Chosen, profile: str, options: argparse.Namespace) -> Catch | None:
    selection = f"{chosen.fault.subsystem or chosen.file.stem} and {chosen.fault.cases or USUAL_CASES}"
    command = ["run", "-q", "-x", "-k", selection, "-n0", "--call-timeout=20", "--shrink-timeout=3"]
    command += [f"--device={options.device}", f"--profile={profile}", f"--seed={options.seed}"]
    run = partial(gpucts, *command, *options.extra, verbose=options.verbose)
    with tempfile.TemporaryDirectory() as folder:
        healthy, faulty = Path(folder, "healthy"), Path(folder, "faulty")
        run(f"--report-dir={faulty}", fault=f"{chosen.file}:{chosen.name}")
        if (catch := first_catch(faulty, chosen, profile, options)) or not chosen.fault.compared:
            return catch
        run(f"--report-dir={healthy}")
        comparison = gpucts("compare", healthy, faulty, verbose=options.verbose)
        if grown := re.search(r"^Costs that grew.*\n  (\S+)", comparison.stdout, re.MULTILINE):
            seconds = sum(json.loads(path.read_text())["seconds"] for path in faulty.glob("run-*.json"))
            return Catch(profile, f"{grown[1]}, by compare", seconds, 0, "none")
        return None


def first_catch(reports: Path, chosen: Chosen, profile: str, options: argparse.Namespace) -> Catch | None:
    for path in reports.glob("run-*.json"):
        record = json.loads(path.read_text())
        for case in sorted(record["cases"], key=lambda case: "shrunk_in" in case):
            if case["outcome"] in DETECTIONS and case["reproducer"]:
                reproducer = reports / case["reproducer"]
                size = len(json.dumps(json.loads(reproducer.read_text())["call"]))
                script = kind_of_script(saved := reproducer.with_suffix(".py"), case["message"])
                if script == "short" and options.scripts and not passes_unplanted(saved, options):
                    script = "unsound"
                if options.keep:
                    options.keep.mkdir(parents=True, exist_ok=True)
                    shutil.copy(saved, options.keep / f"{chosen.title}.py")
                return Catch(profile, case["id"], record["seconds"], size, script)
            if case["id"].startswith("run.missing."):  # a lost feature has no input to save
                return Catch(profile, case["id"], record["seconds"], 0, "none")
            if case["outcome"] == "error":
                print(f"{chosen.title} ended in an error, not a detection:\n{case['message']}")
    return None


def kind_of_script(script: Path, message: str) -> str:
    if DRIFTED in message or NOT_REPEATED in message:
        return "drifted"
    return "full" if script.read_text().startswith("# A gpucts reproducer") else "short"


def passes_unplanted(script: Path, options: argparse.Namespace) -> bool:
    return subprocess.run([options.scripts, script], capture_output=True, timeout=300).returncode == 0


def hunt(chosen: Chosen, options: argparse.Namespace) -> Catch | None:
    """Tries the fault's own profile and, after a miss in smoke, the nightly one. Prints one line."""
    catch = run_with_fault(chosen, chosen.fault.profile, options)
    if not catch and chosen.fault.profile == "smoke" and not options.smoke_only:
        catch = run_with_fault(chosen, "nightly", options)
    result = "MISSED"
    if catch:
        result = f"{catch.profile:7} {catch.seconds:6.1f} s {catch.reproducer_bytes:8} B  "
        result += f"{catch.script:7} {catch.case}"
    print(f"{chosen.title:60} {result}", flush=True)
    return catch


def prepare_device(options: argparse.Namespace) -> list[str]:
    """Preloads the fault library of a stand-in, and returns the values of `Fault.device` that can run."""
    backend = options.device.partition(":")[0]
    if backend == "cuda" and "GPUCTS_CUDA_BUILD" in os.environ:
        os.environ["LD_PRELOAD"] = f"libhooks.so:{os.environ['LD_PRELOAD']}"
        return ["cuda", "cuda stand-in"]
    if backend == "rocm" and "GPUCTS_ROCM_BUILD" in os.environ:
        os.environ["LD_PRELOAD"] = f"libfaults.so:{os.environ['LD_PRELOAD']}"
        without_torch = any(option.startswith("--driver-library") for option in options.extra)
        return ["rocm", "rocm stand-in"] if without_torch else ["rocm bridge"]
    return [backend]


def choose(devices: list[str], options: argparse.Namespace) -> list[Chosen]:
    matching = []
    for file in sorted((ROOT / "mutants/faults").glob("*.py")):
        for name, fault in faults_in(str(file)).items():
            chosen = Chosen(file, name, fault)
            is_named = not options.names or any(part in chosen.title for part in options.names)
            profile_runs = fault.profile == "smoke" or not options.smoke_only
            if fault.device in devices and is_named and profile_runs:
                matching.append(chosen)
    return matching[:: options.every]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only faults whose FILE.NAME contains one of these")
    parser.add_argument("--device", default="cpu", help="run the faults written for this kind of device")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth fault")
    parser.add_argument("--jobs", type=int, default=1, help="how many faults to run at a time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--smoke-only", action="store_true", help="never use the nightly profile")
    parser.add_argument("--verbose", action="store_true", help="show each run's output")
    parser.add_argument("--scripts", metavar="PYTHON", help="run each short script there without its fault")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy each script to this folder")
    parser.add_argument("--extra", action="append", default=[], metavar="OPTION", help="passed to gpucts run")
    options = parser.parse_args()
    chosen = choose(prepare_device(options), options)
    if not chosen:
        parser.error("no fault matches")
    with ThreadPoolExecutor(options.jobs) as pool:
        catches = [catch for catch in pool.map(partial(hunt, options=options), chosen) if catch]
    by_smoke = sum(catch.profile == "smoke" for catch in catches)
    print(f"{len(chosen)} faults: smoke caught {by_smoke}, nightly {len(catches) - by_smoke} more")
    all_sound = all(catch.script != "unsound" for catch in catches)
    untimed = sum("cost.time" not in each.fault.cases for each in chosen)  # smoke measures no time
    return 0 if all_sound and len(catches) == len(chosen) and by_smoke >= SMOKE_TARGET * untimed else 1


if __name__ == "__main__":
    sys.exit(main())
