"""On a local index of made-up nightlies: each is the tests' own torch under another version."""

import json
import subprocess
import sysconfig
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucts.cli import main
from gpucts.commands.bisect import BuildResult, narrow
from gpucts.triage import builds

WRONG = "result = result * 2"
SAVED = "reports/failures/cpu/hypot.values.float32.json"
POSING = """
import planting, sys
def patch(torch):
    torch.__version__, torch.version.git_version = {version!r}, {commit!r}
    real = torch.hypot
    torch.hypot = lambda x, y: real(x, y) * {factor}
sys.meta_path.insert(0, planting._Finder(planting.fault()(patch)))
"""


def publish(index, day, factor, needs=""):
    version = f"2.99.0.dev202601{day:02}+cpu"
    (index / "torch").mkdir(parents=True, exist_ok=True)
    path, info = index / f"torch/torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("posing.py", POSING.format(version=version, commit=f"{day:02}" * 20, factor=factor))
        wheel.writestr("posing.pth", f"{sysconfig.get_path('purelib')}\nimport posing\n")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    with (index / "torch/index.html").open("a") as page:
        page.write(f'<a href="{path.name.replace("+", "%2B")}">{path.name}</a>\n')
    return path


def test_a_range_of_dates_is_narrowed_past_a_build_that_cannot_be_installed(site):
    site.plant(WRONG)
    site.run("-k", "values.float32", "--shrink-timeout=0", status=1)
    site.gpucts("replay", SAVED, "--git-bisect", status=1)
    site.mend()
    site.environment |= {"XDG_CACHE_HOME": str(site.folder / "cache"), "UV_OFFLINE": "1"}
    index = site.folder / "index"
    good, _, _ = (
        publish(index, 1, 1),
        publish(index, 2, 1),
        publish(index, 3, 2, "Requires-Dist: torch-part\n"),
    )
    publish(index, 4, 2), publish(index, 9, 1)
    lines = site.gpucts("bisect", SAVED, "2026-01-01..2026-01-05", "--index=index", status=0).splitlines()
    assert any(line.startswith("torch==2.99.0.dev20260103+cpu: skipped") for line in lines)
    assert f"https://github.com/pytorch/pytorch/compare/{'02' * 20}...{'04' * 20}" in lines
    assert lines[-1].startswith(
        "the failure comes between torch==2.99.0.dev20260102+cpu (torch 2.99.0.dev20260102+cpu)"
    )
    assert "dev20260104" in lines[-1]
    (interpreter,) = site.folder.glob("cache/gpucts/builds/*.dev20260102+*/bin/python")
    assert "no change between the ends" in site.gpucts("bisect", SAVED, good, interpreter, status=1)
    assert "only those from 20260101" in site.gpucts(
        "bisect", SAVED, "2025-01-01..2025-02-01", "--index=index", status=4
    )
    assert "no such wheel" in site.gpucts("bisect", SAVED, "a.whl", good, status=4)
    site.gpucts("replay", SAVED, "--git-bisect", "--python=/bin/true", status=125)
    site.gpucts("replay", "missing.json", "--git-bisect", status=128)


@given(st.lists(st.booleans(), min_size=2, max_size=40), st.integers(0, 40), st.booleans())
def test_the_change_is_found_in_either_direction_around_any_gaps(usable, change, comes):
    def judge(place):
        return BuildResult((place >= change) == comes, {}) if usable[place] else None

    first, last = narrow(len(usable), judge)
    before, after = (
        [p for p in range(len(usable)) if usable[p] and (p < change) == side] for side in (True, False)
    )
    if before and after:
        assert (first, last) == (before[-1], after[0])
    else:
        assert first >= last or judge(first) == judge(last)


def test_nightlies_of_the_rock_are_dated_and_keep_to_one_line_of_torch(tmp_path):
    versions = {
        "2.11.0+rocm7.13.0a20260410": False,
        "2.12.0a0+rocm7.13.0a20260410": True,
        "2.11.0+rocm7.13.0a20260411": False,  # the day's newest, but a step back
        "2.12.0a0+rocm7.13.0rc20260412": True,
        "2.12.0a0+rocm7.14.0a20260501": False,
        "2.12.0+rocm7.2": False,
    }
    (tmp_path / "torch").mkdir()
    links = (f'<a href="torch-{quote(version)}-cp312-cp312-linux_x86_64.whl">' for version in versions)
    (tmp_path / "torch/index.html").write_text("\n".join(links))
    found = builds.parse(["2026-04-01..2026-04-30"], [str(tmp_path)])
    assert [build.package for build in found] == [f"torch=={v}" for v, taken in versions.items() if taken]


@pytest.mark.parametrize(
    ("device", "options", "for_rocm"),
    [
        ("rocm:0", [], True),
        ("cuda:0", [], False),
        ("cuda:0", ["--device=rocm"], True),
        ("rocm:0", ["--device=cpu"], False),
        ("rocm:0", ["--index=ours"], False),
    ],
)
def test_a_failure_on_rocm_gets_rocm_builds(tmp_path, monkeypatch, device, options, for_rocm):
    commands = []

    def uv(command, **more):
        commands.append(command)
        return subprocess.CompletedProcess(command, int("install" in command), "", "made up")

    monkeypatch.setattr(subprocess, "run", uv)
    stored = json.loads((Path(__file__).parents[2] / "stored/v1/vmm.ranges.json").read_text())
    (tmp_path / "saved.json").write_text(json.dumps(stored | {"device": device}))
    words = [f"{tmp_path}/saved.json", "torch==2.8.0", "torch==2.9.0", f"--cache-dir={tmp_path}", *options]
    assert main(["bisect", *words]) == 5
    assert ["--torch-backend=auto" in words for words in commands if "install" in words] == [for_rocm] * 2
