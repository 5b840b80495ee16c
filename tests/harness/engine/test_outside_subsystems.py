"""Subsystems of one's own, through --cases and the entry point group."""

import json
import shutil

import pytest

SINGLE, DOUBLE = "my_hypot.values.float32", "my_hypot.values.float64"
ENTRY = """
version = 1
[[defect]]
id = "hypot-too-long"
summary = "Too long for large x"
scope = { backends = ["cpu"] }
region = { x = { above = 900 } }
ceiling = { relative = 2e-3 }
witness.property = "values"
witness.call = { x = { array = [950], dtype = "float32" }, y = { array = [1], dtype = "float32" } }
"""


@pytest.fixture
def own(site):
    """A copy of hypot in a folder of its own, under a name that holds the shipped one's."""
    folder = shutil.copytree(site.cases / "hypot", site.folder / "team code/my_hypot")
    for path in folder.glob("*.py"):
        text = path.read_text().replace("gpucts_cases.hypot", "my_hypot")
        path.write_text(text.replace('name="hypot"', 'name="my_hypot"'))
    return folder


def test_a_folder_gets_workers_known_defects_reproducers_and_reports(site, own):
    (own / "known.toml").write_text(ENTRY)
    site.plant("result[x > 900] *= 1.001\nif x.dtype == torch.float64: result += 1")
    output = site.run(f"--cases={own}", "--subsystem=my_hypot", "--require=my_hypot", "-n2", status=1)
    assert site.outcomes() == {"my_hypot.known.hypot-too-long": "known", SINGLE: "passed", DOUBLE: "failed"}
    assert "--cases=" in output
    saved = site.reports / site.results()[DOUBLE]["reproducer"]
    assert "SOURCES['my_hypot.device']" in saved.with_suffix(".py").read_text()
    assert "FAILED" in site.gpucts("replay", saved, "--cases", own, status=1)
    assert "my_hypot: can check values" in site.gpucts(
        "doctor", "-v", "--device=cpu", "--cases", own, status=0
    )


def test_a_reproducer_loads_no_code(site, own):
    (own / "__init__.py").write_text("open('loaded', 'w')")
    site.environment["PYTHONPATH"] += f":{own.parent}"
    texts = dict.fromkeys(("case", "subsystem", "property", "device", "message"), "my_hypot")
    saved = {"format": "gpucts-reproducer", "version": 1, "environment": {}, "grant_known": True, "call": {}}
    output = site.gpucts("replay", site.write("saved.json", json.dumps(saved | texts)), status=4)
    assert "unknown subsystem 'my_hypot'" in output
    assert not (site.folder / "loaded").exists()


def test_an_installed_package_is_found_and_names_are_exact(site, own):
    site.write("team code/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    site.write("team code/mine-1.dist-info/entry_points.txt", "[gpucts.subsystems]\nmy_hypot = my_hypot")
    site.environment["PYTHONPATH"] += f":{own.parent}"
    assert "4 tests collected" in site.run("--collect-only", "-k", "hypot", status=0)
    site.run("--subsystem=hypot", status=0)
    assert sorted(site.outcomes()) == ["hypot.values.float32", "hypot.values.float64"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("subsystem.py", "SUBSYSTEM =", "OTHER =", "sets no SUBSYSTEM"),
        ("subsystem.py", 'name="my_hypot"', 'name="hypot"', "already a subsystem 'hypot'"),
        ("subsystem.py", 'name="my_hypot"', 'name="my.hypot"', "cannot name a subsystem"),
        ("subsystem.py", "VALUES = ", "1 / 0\nVALUES = ", "fails on import: ZeroDivisionError"),
        ("__init__.py", '"""torch', 'raise SystemExit(0)\n"""', "fails on import: SystemExit"),
        ("subsystem.py", "", None, "has no subsystem.py"),
        ("test_values.py", "", None, "has no test_*.py"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(site, own, file, old, new, cause):
    if new is None:
        (own / file).unlink()
    else:
        (own / file).write_text((own / file).read_text().replace(old, new))
    assert cause in site.gpucts("doctor", "--facts", "--cases", own, status=4)


def test_a_folder_may_not_shadow_a_module(site, own):
    assert "'json' is taken" in site.run(f"--cases={own.rename(own.with_name('json'))}", status=4)


def test_cases_that_fail_on_import_are_not_green(site, own):
    (own / "test_more.py").write_text("import absent")
    site.run(f"--cases={own}", status=2)
    assert "absent" in site.results()["run.collection"]["message"]
