"""On a local index of made-up nightlies: each is the tests' own torch under another version."""

import sysconfig
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucts.commands import saved
from gpucts.commands.bisect import Judged, narrow
from gpucts.repro.reproducer import Reproducer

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
    assert any(line.startswith("torch==2.99.0.dev20260103+cpu: stepped over") for line in lines)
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
        return Judged((place >= change) == comes, {}) if usable[place] else None

    first, last = narrow(len(usable), judge)
    before, after = (
        [p for p in range(len(usable)) if usable[p] and (p < change) == side] for side in (True, False)
    )
    if before and after:
        assert (first, last) == (before[-1], after[0])
    else:
        assert first >= last or judge(first) == judge(last)


@pytest.mark.parametrize(("note", "times"), [("", 1), ("flaky: this input failed in 2 of 21 runs", 47)])
def test_a_flaky_failure_is_missed_once_in_a_hundred_at_most(note, times):
    assert saved.repeats(Reproducer("", "", "", "cpu", note, {}, True, {})) == times
