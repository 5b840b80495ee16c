import re
import runpy
from pathlib import Path

from packaging.version import Version

from gpucts.devices import Device
from gpucts.known import entries

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(ROOT / "scripts/versions.py")


def test_the_table_joins_neighbouring_releases_and_shows_a_red_witness():
    states = {"2.10.0": "known", "2.1.0": "passed", "2.3.0": "known", "2.11.0": "fixed", "2.12.0": "failed"}
    outcomes = {Version(release): {"op one": state, "op two": "fixed"} for release, state in states.items()}
    rows = SCRIPT["table"](outcomes).splitlines()[2:]
    assert rows == ["| 2.3.0 to 2.10.0, 2.12.0 (failed) | op | `one` |", "| none | op | `two` |"]


def test_the_ranges_of_the_entries_agree_with_what_each_release_showed():
    observed = Path(__file__).with_name("defects_by_release.md").read_text()
    rows = re.findall(r"^\| (\S+) to (\S+) \| (\w+) \| (.*) \|", observed, re.MULTILINE)
    seen = {(name, id): (first, last) for first, last, name, ids in rows for id in re.findall("`(.*?)`", ids)}
    on_cpu = {(d.subsystem, d.id): d for d in entries.load_all([]) if "cpu" in d.backends}
    assert seen.keys() == on_cpu.keys()
    for key, (first, last) in seen.items():
        for release in f"{SCRIPT['FROM_CONDA']} {SCRIPT['FROM_PYPI']}".split():
            covered = on_cpu[key].covers(Device("cpu", environment={"torch": release}))
            assert covered == (Version(first) <= Version(release) <= Version(last)), (key, release)
