import getpass
import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import tomli

from gpucts.commands import vocabulary
from gpucts.known import entries
from gpucts.regions import Fact
from gpucts.registry import subsystem_named
from gpucts.repro.migration import fields_in
from gpucts.repro.reproducer import Reproducer
from gpucts.triage import issue, probing, proposal
from gpucts.verdict import Mismatch, Verdict
from gpucts_reference.problems import Problem

BAND = """
    if x.dtype == torch.float64:
        result = torch.where((x > 200) & (x < 400), result * (1 + 1e-9), result)
"""
SAVED = "reports/failures/cpu/hypot.values.float64.json"


def test_an_entry_is_narrow_keeps_the_file_and_turns_the_case_green(site):
    site.plant(BAND)
    site.run("--no-known", "-k", "values.float64", "--shrink-timeout=1", status=1)
    before = "\ufeff# Ours.\r\nversion = 1 # keep".encode()
    (site.folder / "site.toml").write_bytes(before)
    output = site.gpucts("draft", "known", SAVED, "-o", "site.toml", status=0)
    assert "passes on two seeds" in output
    content = (site.folder / "site.toml").read_bytes()
    assert content.startswith(before)
    assert b"\n" not in content.replace(b"\r\n", b"")
    (entry,) = tomli.loads(content.decode("utf-8-sig"))["defect"]
    assert entry["scope"] == {
        "backends": ["cpu"],
        "torch": f"=={site.record()['environment']['torch'].split('+')[0]}",
    }
    assert entry["region"] == {"quantity": "length", "dtype": "float64", "x": {"min": 200, "max": 400}}
    assert 1e-9 < entry["ceiling"]["relative"] < 1.5e-9
    assert (entry["impact"], entry["uses"]) == ("wrong-result", ["float64"])
    assert entry["example"].startswith("length")
    assert "add: workaround." in output
    assert (site.folder / entry["witness"]).is_file()
    assert "KNOWN" in site.gpucts("replay", "reports", "--known=site.toml", status=0)
    assert "covers it" in site.gpucts("draft", "known", SAVED, "-o", "site.toml", status=1)
    site.plant(BAND.replace("1e-9", "1e-8"))
    site.gpucts("replay", SAVED, "--known=site.toml", status=1)


def test_an_exception_gets_its_words_as_the_ceiling_and_a_bad_file_is_left_alone(site):
    site.plant(
        "if x.dtype == torch.float64 and len(x) > 32: raise RuntimeError(f'{len(x)} is more than a warp')"
    )
    site.run("-k", "values.float64", "--shrink-timeout=1", status=1)
    site.write("bad.toml", "version = 1\ndefect = []\n")
    site.gpucts("draft", "known", SAVED, "-o", "bad.toml", status=4)
    assert (site.folder / "bad.toml").read_text() == "version = 1\ndefect = []\n"
    site.gpucts("draft", "known", SAVED, "-o", "new/site.toml", status=0)
    (entry,) = tomli.loads((site.folder / "new/site.toml").read_text())["defect"]
    assert entry["ceiling"] == {"message": "is more than a warp"}
    assert entry["impact"] == "wrong-refusal"
    assert entry["region"]["size"]["min"] == 33
    report = site.gpucts("draft", "issue", SAVED, status=0)
    assert report.startswith("# hypot, float64: exception: RuntimeError:")
    assert str(site.folder) not in report
    site.mend()
    assert "does not fail" in site.gpucts("draft", "issue", SAVED, "--device=cpu", status=1)


def saved(device, message):
    environment = {"torch": "2.9", "card": "Card", "interpreter": "/home/ada/env/bin/python"}
    return Reproducer("op.a", "op", "values", device, message, environment, True, {}, **fields_in(message))


def test_a_report_names_no_host_user_or_home():
    user, host = getpass.getuser(), socket.gethostname()
    message = (
        f"op on cuda:0 (Card)\n  dP/dx[0] = 1, allowed 2\n  replay: gpucts replay /srv/x.json\n"
        f'  last output:\n    File "/home/ada/env/torch/cuda.py", line 3 ```\n    ada and {user}@{host}'
    )
    report = issue.render(saved("cuda:0", message), f"# {host} /home/ada/x\nassert 1 / 2\n", False, True)
    assert not {"ada", user, host, "home", "srv"} & {*report.replace("/", " ").replace("@", " ").split()}
    for kept in (
        "# op: dP/dx[0] = 1, allowed 2",
        "### 🐛 Describe the bug",
        "assert 1 / 2",
        "cuda.py",
        "````text",
        "torch: 2.9",
    ):
        assert kept in report


@pytest.mark.parametrize(("needs_torch", "heading"), [(False, "### ROCm Component"), (True, "### Versions")])
def test_a_defect_of_hip_goes_into_rocms_template(needs_torch, heading):
    assert heading in issue.render(saved("rocm:0", "vmm"), "pass", False, needs_torch)


def test_a_region_keeps_each_fact_that_probing_never_varied():
    kinds = {
        "reduce": str,
        "index": str,
        "unsafe": bool,
        "odd": bool,
        "rank": float,
        "terms": float,
        "x": float,
    }

    def table(**columns):
        columns |= {"quantity": "output", "reduce": "sum", "unsafe": 0.0, "rank": 2.0, "odd": [0.0, 1.0]}
        return {
            name: np.broadcast_to(np.array(values, float if kinds.get(name, str) is not str else object), 2)
            for name, values in columns.items()
        }

    wrong, right = (
        table(index="lengths", terms=[5, 9], x=[1, 4]),
        table(index="offsets", terms=[1, 2], x=[2, 3]),
    )
    region, _ = proposal.region(wrong, right, {name: Fact(kind, "") for name, kind in kinds.items()})
    assert region == {"quantity": "output", "reduce": "sum", "index": "lengths", "unsafe": False, "rank": 2}


@dataclass(frozen=True, kw_only=True)
class MemoryKept(Problem):
    quantity = "kept"
    owner: str
    size: int
    in_capture: bool


@dataclass(frozen=True, kw_only=True)
class StrayFree(Problem):
    quantity = "kept"


def drafted_ceiling(*problems):
    samples = probing.Samples({}, "kept")
    for problem in problems:
        samples.verdict_type()().fail(Mismatch("kept", "a sentence of ours", problem=problem))
    return proposal.ceiling(samples.tables()[0], "wrong")


def test_a_drafted_ceiling_names_a_problem_by_its_code_and_not_by_our_sentence(tmp_path, monkeypatch):
    seen = [MemoryKept(owner="pool", size=512, in_capture=flag) for flag in (False, True)]
    assert drafted_ceiling(*seen) == {"problem": {"code": "memory_kept", "owner": "pool"}}
    assert drafted_ceiling(StrayFree()) == {"problem": "stray_free"}
    assert drafted_ceiling(StrayFree(), *seen) == {"problem": ["memory_kept", "stray_free"]}
    assert drafted_ceiling(None) == {"message": "a sentence of ours"}

    subsystem = replace(subsystem_named("igamma"), problems=[MemoryKept, StrayFree])
    monkeypatch.setattr(entries, "subsystem_named", lambda name: subsystem)
    stored = Path(__file__).parents[2] / "stored/v1/igamma.values.peak.float64.json"
    entry = {"id": "a", "summary": "b", "scope": {"backends": ["cpu"]}, "region": {"quantity": "kept"}}
    entry |= {"ceiling": drafted_ceiling(*seen), "witness": str(stored)}
    (tmp_path / "site.toml").write_text(f"version = 2\ndefect = {proposal.as_toml(entry)}")
    known = entries.load(tmp_path / "site.toml", "igamma")
    for owner, is_new in ("pool", False), ("graph", True):
        problem = MemoryKept(owner=owner, size=1, in_capture=True)
        assert Verdict({}, known).fail(Mismatch("kept", "reworded", problem=problem)) is is_new


def test_a_problem_is_sampled_at_every_step_where_it_shows():
    samples = probing.Samples({"in_cleanup": Fact(bool, "")}, "kept")
    verdict = samples.verdict_type()()
    for in_cleanup in False, True:
        # A sequence's checks stop at the first problem for which this returns True.
        assert not verdict.fail(Mismatch("kept", "", problem=StrayFree()), {"in_cleanup": in_cleanup})
    assert samples.tables()[0]["in_cleanup"].tolist() == [0, 1]


def test_doctor_lists_each_problem_with_its_fields():
    subsystem = replace(subsystem_named("igamma"), problems=[MemoryKept])
    row = " ".join(vocabulary.lines([subsystem])[-1].split())
    assert row == "igamma memory_kept kept owner (text), size (number), in_capture (true/false)"


WRONG_REDUCTIONS = """
from planting import fault, wrap

@fault()
def planted(torch):
    @wrap("segment_reduce", torch)
    def broken(real, data, reduce, **options):
        return real(data, reduce, **options) * (1.5 if reduce in {} else 1)
"""


def test_an_entry_for_sum_hides_no_defect_of_max(tmp_path):
    paths = [str(Path(__file__).parents[3] / "mutants/site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "GPUCTS_FAULT": f"{tmp_path}/fault.py:planted"}

    def gpucts(broken, *words):
        (tmp_path / "fault.py").write_text(WRONG_REDUCTIONS.format(broken))
        command = [sys.executable, "-m", "gpucts", *words, "--device=cpu"]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    case = "segment_reduce.forward.{}.float32".format
    gpucts(["sum"], "run", "-k", case("sum"), "--shrink-timeout=0")
    drafted = gpucts(["sum"], "draft", "known", f"reports/failures/cpu/{case('sum')}.json", "-o", "site.toml")
    assert drafted.returncode == 0, drafted.stdout + drafted.stderr
    gpucts(["sum", "max"], "run", "-k", case("max"), "--shrink-timeout=0", "--known=site.toml")
    (result,) = json.loads((tmp_path / "reports/run-cpu.json").read_text())["cases"]
    assert (result["outcome"], result["excused"]) == ("failed", {})


EDITS_MEANWHILE = """
    result = result * 2
    for name in "site.toml", "edits":
        with open(name, "a") as file:
            print("# an edit", file=file)
"""


def test_drafts_destroy_no_file_and_the_report_is_utf8_in_any_locale(site):
    site.plant("result = result * 2")
    lines = "lambda s: s.add('x = ' + s.tensor(s.call['x'].repeat(2), 'float64'), 'assert False')"
    site.edit("subsystem.py", "ask_cpu=True", f"script={lines}")
    site.run("-k", "values.float64", "--shrink-timeout=0", status=1)
    theirs = [site.write(SAVED.replace(".json", ".bin"), "mine"), site.write(".site.toml.draft", "mine")]
    site.environment["PYTHONIOENCODING"] = "ascii"
    report = site.gpucts("draft", "issue", SAVED, "--device=cpu", status=0)
    assert "### 🐛 Describe the bug" in report
    assert (site.folder / report.partition("gpucts: attach ")[2].split()[0]).stat().st_size == 64 * 8
    site.write("site.toml", "version = 1\n")
    site.plant(EDITS_MEANWHILE)
    site.gpucts("draft", "known", SAVED, "-o", "site.toml", status=0)
    assert (site.folder / "edits").read_text() + "\n[[defect]]" in (site.folder / "site.toml").read_text()
    assert [path.read_text() for path in theirs] == ["mine", "mine"]
