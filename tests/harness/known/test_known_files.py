import re
from pathlib import Path

import pytest

from gpucts.devices import Device
from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.repro.reproducer import Reproducer

PAGE = Path(__file__).parents[3] / "docs/known-defects.md"
EXAMPLE = re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


@pytest.fixture
def load(tmp_path):
    shipped = next(defect for defect in entries.load_all([]) if defect.subsystem == "igamma")
    saved = Reproducer("a case", "igamma", shipped.witness_property, "cpu", "", {}, True, shipped.witness)
    (tmp_path / re.search(r'witness = "(.*)"', EXAMPLE)[1]).write_text(saved.to_json())

    def load(text, encoding="utf-8"):
        (tmp_path / "site.toml").write_bytes(text.encode(encoding))
        return entries.load_all([tmp_path / "site.toml"])[-1]

    return load


@pytest.mark.parametrize(
    ("backend", "torch", "covered"),
    [
        ("rocm", "2.11.0a0+git1234", True),
        ("rocm", "2.13.1+rocm7.1", True),
        ("rocm", "2.14.0.dev20260101", False),
        ("cuda", "2.12.0", False),
    ],
)
def test_the_manuals_example_covers_its_scope(load, backend, torch, covered):
    assert load(EXAMPLE).covers(Device(backend, environment={"torch": torch})) is covered


def test_a_file_as_people_save_it_reads_the_same(load):
    typed = EXAMPLE.replace("\n", " \r\n").replace('"rocm"', '" ROCm "').replace("summary", "Summary")
    clean, saved = load(EXAMPLE), load(typed, "utf-8-sig")
    assert (saved.backends, saved.summary, saved.region) == (clean.backends, clean.summary, clean.region)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("summary", "sumary", "unknown key 'sumary'"),
        ("x = {", "z = {", "unknown key 'z' in region"),
        ('{ quantity = "P", x = { min = 50, max = 60 } }', '"far_tail"', "unknown key 'far_tail' in region"),
        ('{ quantity = "P", x = { min = 50, max = 60 } }', "{}", "the region is empty"),
        ("min = 50", "min = 70", "the lower one first"),
        ("min = 50", 'min = "50"', "must be a number"),
        (">=2.11,<2.14", "2.11 to 2.14", "bad version range"),
        ('["rocm"]', '["hip"]', "unknown scope.backends 'hip'"),
        ("relative = 1e-4", "relative = inf", "positive and finite"),
        ("relative = 1e-4", "", "the ceiling is empty"),
        ("relative = 1e-4", 'model = "os.system"', "unknown ceiling.model"),
        ("version = 2", "version = 3", "reads versions 1 and 2"),
        ("version = 2", "", "version is missing"),
        ('"igamma"', '"os"', "unknown subsystem 'os'"),
        ("large-x-imprecise", "../up", "an id is"),
        ('witness = "', 'witness = "absent/', "No such file"),
        ("[[defect]]", "[[defect", "line 3"),
        ("version = 2", f"version = {'[' * 5000}", "nested too deeply"),
        ("version = 2", f"{'a.' * 10**5}a = 1", "line 1 is nested too deeply"),
        ("version = 2", "[" + '"a b" . ' * 10**5 + "a]", "nested too deeply"),
        ("min = 50", f"min = 0x{'f' * 999}", "region.x.min"),
        ("min = 50", f"min = {'9' * 5000}", "digits"),
        ('summary = "', 'Summary = ""\nsummary = "', "'summary' twice"),
        ("version = 2", f"#{'.' * 2**22}", "limit of 4 MiB"),
        ("version = 2", EXAMPLE.replace("large-x-", "large_x_"), "duplicate id"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_entry_is_refused_with_file_and_cause(load, old, new, cause):
    assert old in EXAMPLE
    with pytest.raises(BadInput, match=rf"site\.toml.*{re.escape(cause)}"):
        load(EXAMPLE.replace(old, new, 1))


def test_a_witness_that_is_no_call_is_refused(load):
    name = load(EXAMPLE).witness_property
    with pytest.raises(BadInput, match="not a valid input of"):
        load(re.sub("witness = .*", f'witness = {{ property = "{name}", call = {{}} }}', EXAMPLE))


def test_a_bound_that_names_a_candidate_covers_the_nightlies_before_it(load):
    defect = load(EXAMPLE.replace("<2.14", "<2.14.0rc1"))
    builds = ("2.11.0a0+git1", "2.14.0.dev20260101+rocm7", "2.14.0a0+git1", "2.14.0+rocm7", "2.15.0.dev1")
    covered = [defect.covers(Device("rocm", environment={"torch": torch})) for torch in builds]
    assert covered == [True, True, True, False, False]
