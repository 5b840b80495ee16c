import getpass
import socket

import pytest
import tomli

from gpucts.repro.reproducer import Reproducer
from gpucts.triage import issue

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
    assert "is green on two seeds" in output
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
    assert entry["region"]["size"]["min"] == 33
    report = site.gpucts("draft", "issue", SAVED, status=0)
    assert report.startswith("# hypot, float64: exception: RuntimeError:")
    assert str(site.folder) not in report
    site.mend()
    assert "does not fail" in site.gpucts("draft", "issue", SAVED, "--device=cpu", status=1)


def saved(device, message):
    environment = {"torch": "2.9", "card": "Card", "interpreter": "/home/ada/env/bin/python"}
    return Reproducer("op.a", "op", "values", device, message, environment, True, {})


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
